"""A value that is random or depends on hidden state is never stored."""

import random

import pytest
import torch

from tests.cache.file_datasets import read_epoch, write_sample
from tests.cache.values import get_stored_value


@pytest.mark.parametrize(
    ("attributes", "expression"),
    [
        ("", "random.random()"),
        ("", "np.random.rand()"),
        ("", "np.random.randn()"),
        ("", "torch.rand(1).item()"),
        ("x=torch.nn.Dropout()", "self.x(torch.arange(99.0) ** 2).sum().item()"),
        ("x=random.Random(0)", "self.x.random()"),
        ("x=random.Random(0).random", "self.x()"),
        ("x=random.SystemRandom()", "self.x.random()"),
        ("x=np.random.default_rng(0)", "self.x.random()"),
        ("x=np.random.default_rng(0)", "self.x.spawn(1)[0].random()"),
        ("x=np.random.RandomState(0).rand", "self.x()"),
        ("x=torch.Generator()", "torch.rand(1, generator=self.x).item()"),
        ("x=functools.partial(torch.rand, generator=torch.Generator())", "self.x(1).item()"),
        ("x=[np.random.default_rng(n) for n in range(300)]", "self.x[idx].random()"),
        ("", "np.random.default_rng().random()"),
        ("", "np.random.RandomState().rand()"),
        ("", "random.Random().random()"),
        ("", "torch.Generator().seed()"),
        ("", "os.urandom(8)"),
        pytest.param("x=torch.ones(1).cuda()", "torch.rand_like(self.x).item()", marks=pytest.mark.gpu),
    ],
)
def test_random_value_is_never_stored(cache, make_dataset, attributes, expression):
    dataset = make_dataset(f"return {expression}", attributes)
    with pytest.warns(RuntimeWarning, match="did not store") as caught:
        assert len({dataset[0] for _ in range(3)}) == 3
    assert (len(caught), cache.stats.entries, cache.stats.unverifiable) == (1, 0, 3)


@pytest.mark.parametrize(
    "expression",
    [
        "np.random.default_rng(idx).random()",
        "np.random.RandomState(idx).rand()",
        "random.Random(idx).random()",
        "torch.rand(1, generator=torch.Generator().manual_seed(idx)).item()",
    ],
)
def test_locally_seeded_generator_is_cached(cache, make_dataset, expression):
    dataset = make_dataset(f"return {expression}")
    assert dataset[0] == dataset[0] != dataset[1] and cache.stats.hits == 1


def test_forked_generator_is_random_unless_seeded(cache, make_dataset):
    body = "with torch.random.fork_rng(devices=[]): {}; return torch.rand(1).item()"
    unseeded, seeded = (make_dataset(body.format(each)) for each in ("pass", "torch.manual_seed(idx)"))
    with pytest.warns(RuntimeWarning, match="random numbers"):
        first = unseeded[0]
    torch.rand(1)
    assert unseeded[0] != first and seeded[0] == seeded[0] and cache.stats.hits == 1


def test_draws_outside_function_do_not_invalidate(cache, make_dataset):
    dataset = make_dataset("return idx + 0 * id(self)", "x=np.random.default_rng(0)")
    for _ in range(2):
        assert read_epoch(dataset) == [0, 1]
        dataset.x.random(), random.random(), torch.rand(1), cache.close()
    assert cache.stats.hits == 2


@pytest.mark.filterwarnings("ignore:DiskCache did not store")
@pytest.mark.parametrize(
    ("attributes", "body"),
    [
        ("x=0", "self.x += 1; return self.x"),
        ("x=[3, 2, 1]", "return self.x.pop()"),
        ("x=list(range(999, 0, -1))", "return self.x.pop()"),
        ("x=np.zeros(10**5)", "self.x[idx] += 1; return self.x[idx]"),
        ("x=iter([1, 2, 3])", "return next(self.x)"),
        ("x=(n for n in (1, 2, 3))", "return next(self.x)"),
        ("x=queue.SimpleQueue()", "return self.x.get()"),
        ("x=open('data/0.txt')", "return self.x.read(1)"),
    ],
)
def test_stateful_function_is_recomputed(make_dataset, attributes, body):
    write_sample("txt", 0, 123)
    dataset = make_dataset(body, attributes)
    for value in (1, 2, 3):
        getattr(dataset.x, "put" if "Queue" in attributes else "", int)(value)
    assert [int(dataset[0]) for _ in range(3)] == [1, 2, 3]
    getattr(dataset.x, "close", int)()


@pytest.mark.parametrize(
    "expression",
    [
        "time.time()",
        "datetime.datetime.now().year",
        "globals()['__name__']",
        "eval('1')",
        "torch.initial_seed()",
    ],
)
def test_unverifiable_call_prevents_storing(cache, make_dataset, expression):
    with pytest.warns(RuntimeWarning, match="cannot be checked"):
        make_dataset(f"return {expression}")[0]
    assert cache.stats.entries == 0


@pytest.mark.parametrize(
    ("attributes", "expression"),
    [
        ("x=struct.Struct('i')", "self.x.size"),
        ("x=json.JSONDecoder()", "self.x.decode('4')"),
        ("x=torch.ops.aten.add", "self.x(torch.tensor(2), 2)"),
        ("x=torch._C._get_tracing_state", "self.x() or 4"),
        ("x=np.load('data/0.npz')", "self.x['a']"),
    ],
)
def test_library_objects_without_hidden_state_are_cached(cache, make_dataset, attributes, expression):
    write_sample("npz", 0, 4)
    dataset = make_dataset(f"return {expression}", attributes, "import json, struct")
    assert read_epoch(dataset) == read_epoch(dataset) == [4, 4] and cache.stats.hits


def test_version_stores_random_value(open_cache):
    cache = open_cache(version=1)
    assert cache.get_or_compute(0, random.random) == get_stored_value(cache, 0)
