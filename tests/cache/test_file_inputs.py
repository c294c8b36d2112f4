"""An entry is served only while its files, environment variables and dtypes are unchanged."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.cache.file_datasets import READERS, read_epoch, write_sample
from wincore_nb.cache import input_signatures


@pytest.mark.slow
@pytest.mark.windows
@pytest.mark.parametrize(("extension", "body"), READERS)
def test_rewritten_file_recomputes_only_its_sample(cache, make_dataset, extension, body):
    write_sample(extension, 0, 1), write_sample(extension, 1, 2)
    dataset = make_dataset(body)
    assert read_epoch(dataset) == read_epoch(dataset) == [1, 2] and cache.stats.hits == 2
    write_sample(extension, 1, 3)
    assert read_epoch(dataset) == [1, 3] and cache.stats.hits == 3
    write_sample(extension, 0, 4)
    cache.close()
    assert read_epoch(make_dataset(body)) == [4, 3] and cache.stats.hits == 4


@pytest.mark.parametrize(
    ("attributes", "pattern", "selection"),
    [
        ("path='data/1.safetensors'", "%s", "self.path"),
        ("root='data'", "data/%s.safetensors", "1"),
        ("paths=['data/0.safetensors', 'data/1.safetensors']", "%s", "self.paths[1]"),
        ("rows=[(f'data/{n}.safetensors', n) for n in range(999)]", "%s", "self.rows[1][0]"),
    ],
)
def test_captured_paths_cover_unobserved_reader(cache, make_dataset, attributes, pattern, selection):
    # Like a reader in C, this library function raises no audit event and is not monitored.
    source = (
        f"library = {{'__name__': 'safetensors', 'load_file': load_file}}\n"
        f"exec(\"def read(self): return load_file({pattern!r} % {selection})['a'][0]\", library)\n"
        "read = library['read']"
    )
    write_sample("safetensors", 1, 1)
    dataset = make_dataset("return read(self)", attributes, source)
    assert (dataset[1], dataset[1], cache.stats.hits) == (1, 1, 1)
    write_sample("safetensors", 1, 2)
    assert dataset[1] == 2


def test_sample_depends_only_on_its_row_of_short_file_list(cache, make_dataset):
    write_sample("txt", 0, 1), write_sample("txt", 1, 2)
    dataset = make_dataset(
        "return read_text(self.rows[idx][0])", "rows=[('data/0.txt', 0), ('data/1.txt', 1)]"
    )
    assert read_epoch(dataset) == [1, 2]
    write_sample("txt", 1, 3)
    assert read_epoch(dataset) == [1, 3] and cache.stats.hits == 1


def test_unobserved_reader_in_large_directory_is_recomputed(make_dataset, monkeypatch):
    monkeypatch.setattr(input_signatures, "MAX_TREE_ENTRIES", 1)
    write_sample("txt", 0, 1), write_sample("txt", 1, 1)
    with pytest.warns(RuntimeWarning, match="files in data"):
        assert make_dataset("return len(self.root)", "root='data'")[0] == 4


@pytest.mark.windows
def test_immediate_same_size_rewrite_is_detected(make_dataset):
    dataset = make_dataset("return read_text('data/0.txt')")
    for value in range(10):
        write_sample("txt", 0, value)
        assert dataset[0] == str(value)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows reports no time of the last status change")
def test_rewrite_with_same_mtime_is_detected(make_dataset):
    dataset = make_dataset("return read_text('data/0.txt')")
    for value in (1, 2):
        write_sample("txt", 0, value)
        os.utime("data/0.txt", (1e9, 1e9))
        assert dataset[0] == str(value)


@pytest.mark.windows
@pytest.mark.parametrize(
    "body",
    [
        "return len(os.listdir('data'))",
        "return len(glob.glob('data/*.txt'))",
        "return len(list(pathlib.Path().glob('data/**/*.txt')))",
        "return os.path.exists(f'data/{idx}.txt')",
        "return pathlib.Path(f'data/{idx}.txt').is_file()",
        "try: return len(read_text(f'data/{idx}.txt'))\n        except OSError: return 0",
    ],
)
def test_file_creation_and_deletion_are_detected(cache, make_dataset, body):
    dataset = make_dataset(body)
    assert (dataset[0], dataset[0], cache.stats.hits) == (0, 0, 1)
    write_sample("txt", 0, 5)
    assert dataset[0] == 1
    os.remove("data/0.txt")
    assert dataset[0] == 0


def test_relative_path_follows_working_directory(make_dataset, monkeypatch):
    dataset = make_dataset("return read_text(pathlib.Path('data/0.txt').resolve())")
    write_sample("txt", 0, 1)
    assert dataset[0] == "1"
    os.makedirs("other/data")
    monkeypatch.chdir("other")
    write_sample("txt", 0, 2)
    assert dataset[0] == "2"


@pytest.mark.parametrize(
    "body",
    [
        "with open(self.log, 'a') as file: file.write('x')\n        return idx",
        "with tempfile.TemporaryDirectory() as name:\n"
        "            np.save(f'{name}/a.npy', idx); return np.load(f'{name}/a.npy')",
    ],
)
def test_output_files_are_not_inputs(cache, make_dataset, body):
    dataset = make_dataset(body, "log='data/log.txt'")
    assert read_epoch(dataset) == read_epoch(dataset) == [0, 1] and cache.stats.hits == 2


@pytest.mark.parametrize(
    ("extension", "attributes", "body"),
    [
        ("txt", "x=open('data/0.txt', 'rb', 0)", "self.x.seek(0); return self.x.read()"),
        ("npy", "x=np.load('data/0.npy', mmap_mode='r')", "return self.x[0]"),
        (
            "db",
            "x=sqlite3.connect('data/0.db')",
            "return self.x.execute('PRAGMA user_version').fetchone()[0]",
        ),
    ],
)
@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not overwrite mapped files")
def test_file_behind_open_handle_is_checked(cache, make_dataset, extension, attributes, body):
    write_sample(extension, 0, 1)
    dataset = make_dataset(body, attributes)
    assert read_epoch(dataset) == read_epoch(dataset) == [1, 1] and cache.stats.hits == 2
    write_sample(extension, 0, 2)
    assert read_epoch(dataset) == [2, 2]
    getattr(dataset.x, "close", int)()


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_write_to_large_memory_map_is_detected(cache, make_dataset, mode):
    writer = np.lib.format.open_memmap("data/0.npy", "w+", np.uint8, (2**24 + 1,))
    dataset = make_dataset("return self.x[idx + 99]", f"x=np.load('data/0.npy', mmap_mode={mode!r})")
    for value in (1, 2):
        writer[100] = value  # only the first write to a page updates the file's timestamps
        assert read_epoch(dataset) == [0, value]
    assert cache.stats.hits == 1


@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not replace open files")
def test_handle_of_replaced_file_stores_nothing(make_dataset):
    arguments = "self.x.seek(0); return self.x.read()", "x=open('data/0.txt')"
    write_sample("txt", 0, 1), write_sample("txt", 1, 2)
    old = make_dataset(*arguments)
    os.replace("data/1.txt", "data/0.txt")
    new = make_dataset(*arguments)
    with old.x, new.x, pytest.warns(RuntimeWarning, match="replaced"):
        assert (old[0], new[0]) == ("1", "2")


@pytest.mark.parametrize(
    ("body", "source"),
    [
        ("self.x = self.x or safe_open('data/0.safetensors', 'np'); return self.x.get_tensor('a')[0]", ""),
        ("self.x = self.x or load_file('data/0.safetensors'); return self.x['a'][0]", ""),
        ("return read()['a'][0]", "@functools.cache\ndef read(): return load_file('data/0.safetensors')"),
    ],
)
@pytest.mark.skipif(sys.platform == "win32", reason="Windows does not overwrite mapped files")
def test_file_opened_by_first_call_is_checked(cache, make_dataset, body, source):
    for value, hit_count in ((1, 0), (1, 1), (2, 0)):
        if not hit_count:
            write_sample("safetensors", 0, value)
        dataset, hits_before = make_dataset(body, "x=None", source), cache.stats.hits
        assert read_epoch(dataset) == [value] * 2 and cache.stats.hits - hits_before >= hit_count


def test_memoized_file_is_input_of_later_samples(make_dataset):
    arguments = "return read()", "", "@functools.cache\ndef read(): return read_text('data/0.txt')"
    write_sample("txt", 0, 1)
    assert read_epoch(make_dataset(*arguments)) == [1, 1]
    write_sample("txt", 0, 2)
    assert make_dataset(*arguments)[1] == "2"


def test_environment_variable_is_checked_and_not_stored(cache, make_dataset, monkeypatch):
    dataset = make_dataset("return len(os.getenv('SAMPLE_TOKEN', ''))")
    assert dataset[0] == 0
    monkeypatch.setenv("SAMPLE_TOKEN", "confidential")
    assert (dataset[0], dataset[0], cache.stats.hits) == (12, 12, 1)
    cache.close()
    assert not any(b"confidential" in path.read_bytes() for path in cache.directory.rglob("*.sqlite"))


def test_autocast_and_default_dtype_are_part_of_key(make_dataset):
    dataset = make_dataset("return torch.ones(1, 1) @ torch.ones(1, 1)")
    assert dataset[0].dtype is torch.float32
    with torch.autocast("cpu"):
        assert dataset[0].dtype is torch.bfloat16
    torch.set_default_dtype(torch.float64)
    try:
        assert dataset[0].dtype is torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_concurrent_misses_record_their_own_files(cache, make_dataset):
    write_sample("txt", 0, 1), write_sample("txt", 1, 2)
    body = "barrier.wait(30); value = read_text(f'data/{idx}.txt'); barrier.wait(30); return value"
    dataset = make_dataset(body, source="barrier = threading.Barrier(2)")
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(dataset.__getitem__, range(2))) == ["1", "2"]
    write_sample("txt", 1, 3)
    assert dataset[0] == "1" and cache.stats.hits == 1


@pytest.mark.skipif(sys.platform != "linux", reason="forks workers")
def test_workers_check_files_and_redraw_augmentations(cache, make_dataset):
    def read_with_workers(dataset):
        return list(torch.utils.data.DataLoader(dataset, None, num_workers=2, multiprocessing_context="fork"))

    write_sample("txt", 0, 1), write_sample("txt", 1, 2)
    dataset = make_dataset("return read_text(f'data/{idx}.txt')")
    assert read_with_workers(dataset) == ["1", "2"]
    write_sample("txt", 1, 3)
    assert read_with_workers(dataset) == ["1", "3"] and cache.stats.hits == 1
    augmented = make_dataset("return torch.rand(1).item()")
    assert len({*read_with_workers(augmented), *read_with_workers(augmented)}) == 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_compiled_function_reads_are_checked(cache, make_dataset):
    source = (
        "WEIGHTS = torch.zeros(10**5)\n"
        "def add_weight(x): return x + WEIGHTS[7]\n"
        "compiled = torch.compile(add_weight, backend='eager', fullgraph=True)"
    )
    dataset = make_dataset("return compiled(torch.ones(1)) + WEIGHTS[idx]", source=source)
    assert read_epoch(dataset) == read_epoch(dataset) == [1, 1]
    dataset.load_sample.__globals__["WEIGHTS"][7] = 1
    assert read_epoch(dataset) == [2, 2]
