"""The cases of the tools that inspect a model, the namespace or the machine."""

import torch
from torch import nn

from benchmarks.scale.timing import SHELL, print_timings

LOOP = "for _ in range(20):\n    model(x).sum().backward(); optimizer.step(); optimizer.zero_grad()\n"
MODEL = """import torch
model = torch.nn.Sequential(*[torch.nn.Linear(16, 16) for _ in range({})])
optimizer, x = torch.optim.SGD(model.parameters(), 1e-6), torch.ones(8, 16)
"""
STEP = """loader = [x] * 64
def step(batch):
    model(batch).sum().backward(); optimizer.step(); optimizer.zero_grad()
"""
LANGUAGE_MODEL = """from tests.inference.generation.models import build_tiny_model, create_prompt
language_model, ids = build_tiny_model(n_layer={}), create_prompt()
"""


def time_models():
    for layers in (25, 2500):
        SHELL.run_cell(MODEL.format(layers)).raise_error()
        size, indented = f", {2 * layers:,} tensors", LOOP.replace("\n ", "\n     ")
        with open("train.py", "w") as script:
            script.write(MODEL.format(layers) + LOOP)
        print_timings("20 bare steps" + size, call=LOOP)
        print_timings(
            "watched" + size,
            "%%watch\n" + LOOP,
            f"with wc.watch():\n    {indented}",
            "run train.py",
            is_required=True,
        )
        print_timings("guarded" + size, "%%watch --guard\n" + LOOP, None, "run --guard train.py")
        print_timings("its dashboard" + size, "%runs train.py", "wc.load_run('train.py')", "report train.py")
        print_timings("who holds memory" + size, "%vram", "wc.memory.holders()")
        print_timings("a cell's memory" + size, "%%vram\n" + LOOP)
        save_code = (
            "with wc.io.Checkpointer(tempfile.mkdtemp(dir='.')) as saver:\n    saver.save(1, model=model)"
        )
        print_timings("checkpoint" + size, call=save_code, is_required=True)
        print_timings("restore" + size, call="wc.io.Checkpointer(saver.folder).restore(model=model)")
        print_timings("Tensor Core check" + size, call="wc.precision.check_tensor_cores(model)")
        print_timings("pipeline" + size, "%pipeline --model model --example x")
        print_timings("trace" + size, "%%trace\n" + LOOP)


def time_searches():
    for tensors in (50, 5000):
        SHELL.run_cell(MODEL.format(tensors // 2) + STEP + LANGUAGE_MODEL.format(tensors // 12)).raise_error()
        print_search_timings(f", {tensors:,} tensors")


def print_search_timings(size):
    print_timings(
        "tuning" + size,
        "%tune step model loader --only fused",
        "wc.tune.search(step, model, loader, only=['fused'])",
    )
    print_timings(
        "two back ends" + size,
        "%infer model x --backends eager,bf16",
        "wc.inference.compare(model, x, backends='eager,bf16')",
    )
    print_timings(
        "generating" + size,
        "%infer --generate language_model ids --backends static --new-tokens 2 --repeats 1",
        "wc.inference.compare_generation(language_model, ids, backends='static', new_tokens=2, repeats=1)",
    )
    print_timings(
        "planning" + size,
        "%infer --plan language_model --length 32 --memory 8GiB",
        "wc.inference.plan_generation(language_model, 32, memory='8GiB')",
    )


def time_namespace():
    for count in (1000, 10**6):
        names = {f"v{i}": [i] for i in range(count // 10)}
        SHELL.push(names | {"rows": [{"i": i} for i in range(count)], "net": nn.Linear(999, 999)})
        SHELL.push({"losses": [torch.ones(()) for _ in range(count // 10)]})
        size = f", {count:,} objects"
        print_timings("who holds memory" + size, "%vram", "wc.memory.holders()")
        print_timings("freeing" + size, "%vram --free", "wc.memory.free()")
        print_timings("an empty watch" + size, "%%watch\npass", "with wc.watch(): pass")
        print_timings(
            "two ranks" + size, "%%ddp -n 2 --cpu\nnet", "wc.multigpu.launch(lambda: 1, 2, cpu=True)"
        )
    SHELL.run_cell(MODEL.format(25) + STEP + LANGUAGE_MODEL.format(4)).raise_error()
    print_search_timings(f", 50 tensors{size}")


def time_machine():
    print_timings("spec", "%spec", "wc.spec.get_system_spec()", "spec")
    print_timings("doctor", "%doctor", "wc.doctor.check_environment()", "doctor")
    print_timings("gpu", "%gpu --once", "wc.gpu_status()", "gpu")
    print_timings("topology", "%topology", "wc.multigpu.detect_topology_with_plan()", "topology")
    print_timings("pipeline, 4 stages of 8", "%pipeline", "wc.multigpu.compare_pipelines()")
    print_timings("pipeline, 64 stages of 256", "%pipeline -p 64 -m 256")
