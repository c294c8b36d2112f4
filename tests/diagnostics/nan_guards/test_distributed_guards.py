"""A replay bypasses DDP. A sharded model cannot be replayed, so it has live hooks from the first step."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from tests.diagnostics.nan_guards.guarded_training import (
    BAD_INDEX,
    BAD_ROW,
    BAD_STEP,
    Regressor,
    assert_origin,
    create_dataset,
    list_origin_issues,
    train_regressor,
    watch_with_guard,
)

pytestmark = pytest.mark.slow


@pytest.fixture
def device_mesh(device, tmp_path):
    backend = "nccl" if device == "cuda" else "gloo"
    if not dist.is_available() or not dist.is_backend_available(backend):
        pytest.skip(f"torch has no {backend} backend")
    dist.init_process_group(backend, store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    yield init_device_mesh(device, (1,))
    dist.destroy_process_group()


def shard_model(model, mesh, method):
    from torch.distributed import fsdp

    if method == "fully_shard":
        fsdp.fully_shard(model.decoder.body, mesh=mesh)
        return fsdp.fully_shard(model, mesh=mesh)
    return fsdp.FullyShardedDataParallel(model, device_id=model.gain.device, use_orig_params=True)


@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.parametrize("method", ["fully_shard", "wrapper"])
@pytest.mark.parametrize(
    ("bad_feature", "expected"),
    [
        (None, None),
        (-1.0, {"code": "module_output_nan", "module": "decoder.norm"}),
        (0.0, {"code": "module_grad_nan", "module": "decoder.norm"}),
        (torch.nan, {"code": "input_nan", "module": "<input>", "samples": [BAD_ROW]}),
    ],
)
def test_sharded_model_uses_live_hooks(method, bad_feature, expected, device_mesh, device):
    model = shard_model(Regressor().to(device), device_mesh, method)
    with watch_with_guard() as run:
        train_regressor(model, DataLoader(create_dataset(bad_feature), 8), device)
    assert any("live hooks" in note and "sharded" in note for note in run.notes), run.notes
    issues = [{"code": each.code, "step": each.step, **each.data} for each in list_origin_issues(run)]
    expected_issues = [expected | {"step": BAD_STEP}] if expected else []
    assert [{key: each.get(key) for key in expected_issues[0]} for each in issues] == expected_issues
    assert all("sharded" in each["replay_failure"] for each in issues)


def test_ddp_model_is_replayed(device_mesh, device):
    model = DistributedDataParallel(Regressor().to(device))
    with watch_with_guard() as run:
        train_regressor(model, DataLoader(create_dataset(0.0), 8), device)
    assert_origin(run, code="module_grad_nan", module="decoder.norm", dataset_indices=[BAD_INDEX])
