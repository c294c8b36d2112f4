"""Ranks with a GPU. NCCL allows one rank per GPU, but two gloo ranks can share one."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import wincore_nb as wc
from tests.training import compute_loss, create_loader, create_mlp, train_model
from wincore_nb.diagnostics.recording import rank_info
from wincore_nb.multigpu import RankError, launch, run_cell

pytestmark = pytest.mark.gpu
NO_NORM_NOTE = "The gradient norm is not recorded: the norm of a sharded gradient would need a collective."


def flatten_weights(model):
    return torch.cat([parameter.detach().cpu().flatten() for parameter in model.parameters()])


def create_model():
    return create_mlp("cuda").eval()


def create_sgd(model):
    return torch.optim.SGD(model.parameters(), 0.1, 0.9)


def run_torchrun(script, ranks, tmp_path):
    (file := tmp_path / "train.py").write_text(script)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    loopback = dict.fromkeys(
        ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), wc.hardware.get_loopback_interface()
    )
    options = [f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    process = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, file],
        env=os.environ
        | loopback
        | {"PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])},
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert process.returncode == 0, process.stderr[-3000:]
    return [pickle.loads((tmp_path / f"results{rank}").read_bytes()) for rank in range(ranks)]


def run_one_nccl_rank():
    plan = wc.multigpu.init_from_env()
    model = DDP(create_model(), **wc.multigpu.ddp_kwargs(plan))
    with wc.watch(quiet=True) as run:
        train_model(model, create_sgd(model), create_loader(160), plan.device)
    Path("results0").write_bytes(
        pickle.dumps((dist.get_backend(), run.status().steps, run.notes, flatten_weights(model)))
    )
    dist.destroy_process_group()


def run_two_gloo_ranks():
    os.environ["LOCAL_RANK"], dist.is_nccl_available = "0", lambda: False
    plan = wc.multigpu.init_from_env()
    results, rank = {"backend": dist.get_backend()}, plan.rank

    def create_ddp_model():
        model = DDP(create_model(), **wc.multigpu.ddp_kwargs(plan))
        return model, create_sgd(model)

    model, optimizer = create_ddp_model()
    with wc.watch(name="skip", on_nan="skip", quiet=True):
        for step, (x, y) in enumerate(create_loader(160)):
            loss = compute_loss(model, (x[rank::2], y[rank::2]), "cuda")
            (loss + (float("inf") if (step, rank) == (7, 1) else 0)).backward()
            optimizer.step()
            optimizer.zero_grad()
    results["skip"] = flatten_weights(model)
    # create_model turns dropout off, and the ranks share one dataset.
    with wc.watch(name="late", quiet=True, ignore=["train_in_eval_mode", "duplicate_samples"]):
        train_model(*create_ddp_model(), create_loader(400, wait_s=0.06 * rank), "cuda")
    with wc.watch(on_nan="stop", quiet=True) as run:
        for step, batch in enumerate(create_loader(10**6)):
            (compute_loss(model, batch, "cuda") + (float("inf") if (step, rank) == (3, 1) else 0)).backward()
            optimizer.step()
            optimizer.zero_grad()
    results["stop"] = run.state, run.status().steps
    Path(f"results{rank}").write_bytes(pickle.dumps(results))
    dist.destroy_process_group()


def train_single_process(skipped_step=None):
    model = create_model()
    train_model(
        model,
        create_sgd(model),
        [batch for i, batch in enumerate(create_loader(160)) if i != skipped_step],
        "cuda",
    )
    return flatten_weights(model)


def test_init_from_env_selects_nccl_under_torchrun(tmp_path):
    (results,) = run_torchrun("from tests.multigpu.test_gpu_ranks import *; run_one_nccl_rank()", 1, tmp_path)
    assert results[:3] == ("nccl", 20, [])
    torch.testing.assert_close(results[3], train_single_process())


def test_gloo_ranks_skip_stop_and_report_straggler(tmp_path):
    first, second = run_torchrun(
        "from tests.multigpu.test_gpu_ranks import *; run_two_gloo_ranks()", 2, tmp_path
    )
    assert first["backend"] == "gloo" and first["stop"] == second["stop"] and first["stop"][0] == "stopped"
    torch.testing.assert_close([first["skip"], second["skip"]], [train_single_process(skipped_step=7)] * 2)
    nan, late = (wc.load_run(name).status().worst_first()[0] for name in ("skip", "late"))
    assert (nan.code, nan.step, nan.data["ranks"]) == ("loss_nan_or_inf", 7, [1])
    assert (late.code, late.data["ranks"], late.data["phase"]) == ("rank_straggler", [1], "data")


def test_fsdp_skips_nan_step_and_gathers_shards():
    model = create_model()
    namespace = {
        "model": model,
        "batches": create_loader(160),
        "compute_loss": compute_loss,
        "torch": torch,
        "device_name": "cuda:7",
    }
    source = """
from torch.distributed.fsdp import fully_shard
optimizer = torch.optim.SGD(fully_shard(model).parameters(), 0.1, 0.9)
for step, batch in enumerate(batches):
    compute_loss(model, batch, device_name).backward()
    if step == 5:
        model[0].weight.grad.to_local()[0] = float("nan")
    optimizer.step(); optimizer.zero_grad()
device_name
"""
    result = run_cell(source, namespace, 1, on_nan="skip")
    assert (result.value, result.run.notes, type(model[0].weight)) == ("cuda:0", [NO_NORM_NOTE], nn.Parameter)
    torch.testing.assert_close(flatten_weights(model), train_single_process(skipped_step=5))


@pytest.mark.parametrize("kind", ["fully_shard", "FullyShardedDataParallel"])
def test_fsdp_waits_count_as_communication(kind):
    def run_rank():
        from torch.distributed import fsdp

        rank_info.get_rank_info = lambda: rank_info.RankInfo(0, 2)  # NCCL allows only one rank per GPU
        model = create_model()
        batch = [tensor.cuda() for tensor in next(iter(create_loader()))]
        if kind == "fully_shard":
            for part in (model[0], model[3], model):
                fsdp.fully_shard(part)
            compute_loss(model, batch, "cuda").backward()
            side_stream = model._get_fsdp_state()._comm_ctx.reduce_scatter_stream
        else:
            model = fsdp.FullyShardedDataParallel(model)
            compute_loss(model, batch, "cuda").backward()
            side_stream = model._unshard_stream
        optimizer = create_sgd(model)
        with wc.watch(quiet=True) as run:
            for _ in range(40):
                with torch.cuda.stream(side_stream):  # simulates a slow link
                    torch.cuda._sleep(10**8)
                compute_loss(model, batch, "cuda").backward()
                optimizer.step()
        return run.bottleneck_report().verdict, run.notes, run.bottleneck_report().phase_seconds

    verdict, notes, phases = launch(run_rank, 1)[0]
    assert verdict == "communication-bound" and set(notes) <= {NO_NORM_NOTE}, phases


def test_nccl_timeout_is_reported_as_hang():
    def run_rank():
        value = torch.ones(1, device="cuda")
        dist.all_reduce(value)
        torch.cuda._sleep(3 * 10**10)
        dist.all_reduce(value, async_op=True).wait()
        return value.item()

    with pytest.raises(RankError, match=r"(?s)Rank 0 hung for 5 s.*value.item"):
        launch(run_rank, 1, timeout_s=5)


def test_ddp_magic_trains_on_gpu_and_rejects_excess_ranks(request, capsys):
    pytest.importorskip("IPython")
    shell = request.getfixturevalue("shell")
    shell.run_cell(
        "model = create_mlp('cuda').eval(); optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)"
    )
    shell.run_cell("""%%ddp --as run
train_model(torch.nn.parallel.DistributedDataParallel(model), optimizer, create_loader(160), device)
""").raise_error()
    torch.testing.assert_close(flatten_weights(shell.user_ns["model"]), train_single_process())
    assert shell.user_ns["run"].status().steps == 20
    shell.run_cell(f"%%ddp -n {torch.cuda.device_count() + 1}\npass")
    assert "ask for CPU ranks with --cpu" in capsys.readouterr().err
