"""Fits models under a memory cap with `%%tune`, and compares with halving the batch and accumulating.

    python -m benchmarks.memory_fit [llama vit unet gpt2 convnext] [--gib 6 8 12] [--budget 60]

The searches run out of memory for real, under an allocator cap. Their code is then pasted into a new copy of
the program.

Targets: twice the speed of the halved batch, a peak predicted within 10%, and the gradient of the uncapped
run. It needs a CUDA GPU of 40 GB or more, torchvision and transformers.
"""

import argparse
import gc
import linecache
import math
from contextlib import suppress
from functools import cache, partial
from itertools import product
from types import FunctionType

import torch

import wincore_nb as wc
from wincore_nb.benchmarking.timer import time_consecutive_calls
from wincore_nb.memory.fragmentation import preserve_allocator_settings

GPU, TIMING_S = torch.device("cuda"), 0.5
IMPORTS = """
import torch, torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
torch.manual_seed(0)
"""
PROGRAMS = {
    "llama": """
from transformers import LlamaConfig, LlamaForCausalLM

config = LlamaConfig(
    vocab_size=64_000, hidden_size=1024, intermediate_size=2816, num_hidden_layers=12, num_attention_heads=16
)
with torch.device("cuda"):
    model = LlamaForCausalLM(config)
tokens = torch.randint(64_000, (64, 1024))
loader = DataLoader(TensorDataset(tokens, tokens), 16)
compute_loss = lambda x, y: model(input_ids=x, labels=y).loss
""",
    "vit": """
from torchvision.models import vit_b_16

with torch.device("cuda"):
    model = vit_b_16()
nn.init.normal_(model.heads.head.weight, std=0.02)  # with the default zeros, no other layer has a gradient
loader = DataLoader(TensorDataset(torch.randn(256, 3, 224, 224), torch.randint(1000, (256,))), 128)
compute_loss = lambda x, y: F.cross_entropy(model(x), y)
""",
    "unet": """
def build_stage(inputs, outputs):
    layers = []
    for width in (inputs, outputs):
        layers += [nn.Conv2d(width, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(True)]
    return nn.Sequential(*layers)

class UNet(nn.Module):
    def __init__(self, widths=(64, 128, 256, 512, 1024)):
        super().__init__()
        self.down = nn.ModuleList(map(build_stage, (3, *widths), widths))
        self.enlarge = nn.ModuleList(nn.ConvTranspose2d(width, width // 2, 2, 2) for width in widths[:0:-1])
        self.up = nn.ModuleList(build_stage(width, width // 2) for width in widths[:0:-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, x):
        skips = []
        for stage in self.down[:-1]:
            skips.append(stage(x))
            x = F.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for enlarge, stage in zip(self.enlarge, self.up):
            x = stage(torch.cat([skips.pop(), enlarge(x)], 1))
        return self.head(x)

with torch.device("cuda"):
    model = UNet()
images = torch.randn(64, 3, 256, 256)
loader = DataLoader(TensorDataset(images, (images[:, 0] > 0).long()), 32)
compute_loss = lambda x, y: F.cross_entropy(model(x), y)
""",
    "gpt2": """
from transformers import GPT2Config, GPT2LMHeadModel

with torch.device("cuda"):
    model = GPT2LMHeadModel(GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0))
tokens = torch.randint(50_257, (96, 513))
loader = DataLoader(TensorDataset(tokens[:, :-1], tokens[:, 1:]), 24)
compute_loss = lambda x, y: F.cross_entropy(model(x).logits.flatten(0, 1), y.flatten())
""",
    "convnext": """
from torchvision.models import convnext_tiny

with torch.device("cuda"):
    model = convnext_tiny(stochastic_depth_prob=0.0)
loader = DataLoader(TensorDataset(torch.randn(256, 3, 224, 224), torch.randint(1000, (256,))), 128)
compute_loss = lambda x, y: F.cross_entropy(model(x), y)
""",
}
LOOP = """
for epoch in range(1000):
    for x, y in loader:
        optimizer.zero_grad()
        loss = compute_loss(x.cuda(), y.cuda())
        loss.backward()
        optimizer.step()
"""


def build_program(name):
    gc.collect()
    torch.cuda.empty_cache()
    variables = {"__name__": "__main__"}
    exec(f"{IMPORTS}{PROGRAMS[name]}optimizer = torch.optim.AdamW(model.parameters(), 1e-4)", variables)
    return variables


def search_recipe(name, gib, options):
    file = "<ipython-input-1-loop>"
    linecache.cache[file] = len(LOOP), None, LOOP.splitlines(keepends=True), file
    train_fn = FunctionType(compile(LOOP, file, "exec"), build_program(name))
    with wc.memory.limit_vram(gib=gib):
        report = wc.tune_training(train_fn, options.budget, skip=options.skip, progress=False)
    print(f"\n== {name} in {gib:g} GiB\n{report}", flush=True)
    print("Seconds:", ", ".join(f"{trial.seconds:.1f}" for trial in report.trials), flush=True)
    predicted_bytes = report.best.predicted_bytes if report.best else None
    return {
        "code": report.code,
        "predicted_bytes": predicted_bytes,
        "unmodified_bytes": report.peak_bytes or math.nan,
    }


class TrainingProgram:
    """A new copy of a program, with `code` pasted before its loop and one batch on the GPU."""

    def __init__(self, name, code=""):
        self.variables = build_program(name)
        exec(code, self.variables)
        self.batch = [each.to(GPU) for each in next(iter(self.variables["loader"]))]
        self.first_gradient = None

    def run_step(self, micro_batch_count):
        self.variables["optimizer"].zero_grad()
        for x, y in zip(*(each.chunk(micro_batch_count) for each in self.batch), strict=True):
            (self.variables["compute_loss"](x, y) / micro_batch_count).backward()
        if self.first_gradient is None:
            weights = self.variables["model"].parameters()
            self.first_gradient = torch.cat([each.grad.flatten()[::97] for each in weights]).cpu()
        self.variables["optimizer"].step()

    def measure_step(self, micro_batch_count=1):
        """Return the first gradient, the peak bytes and the seconds per step."""
        run_step = partial(self.run_step, micro_batch_count)
        run_step()
        torch.cuda.reset_peak_memory_stats()
        step_s = time_consecutive_calls(run_step, GPU, 1)
        if (step_count := round(TIMING_S / step_s)) > 1:
            step_s = time_consecutive_calls(run_step, GPU, step_count)
        return self.first_gradient, torch.cuda.max_memory_allocated(), step_s

    def measure_halved_batch(self):
        """Return the lowest power of two of micro-batches that fits, with its measurements, or None."""
        for count in (2**exponent for exponent in range(len(self.batch[0]).bit_length())):
            with suppress(torch.OutOfMemoryError):
                return count, *self.measure_step(count)
            self.variables["optimizer"].zero_grad()
            torch.cuda.empty_cache()
        return None


@cache
def measure_uncapped(name):
    return TrainingProgram(name).measure_step()


def compare_recipe(name, gib, recipe):
    """Print the measurements of a result of `search_recipe`, beside those of the halved batch."""
    expected, uncapped_bytes, uncapped_s = measure_uncapped(name)

    def format_step(gradient, step_s):
        return f"{step_s * 1e3:.0f} ms, gradient off by {(gradient - expected).norm() / expected.norm():.1%}"

    print(f"\n{name} in {gib:g} GiB; uncapped {uncapped_s * 1e3:.0f} ms, {uncapped_bytes / 2**30:.1f} GiB")
    with wc.memory.limit_vram(gib=gib), preserve_allocator_settings():
        if halved := TrainingProgram(name).measure_halved_batch():
            count, gradient, _, halved_s = halved
            print(f"  {count} micro-batches: {format_step(gradient, halved_s)}", flush=True)
        else:
            print("  halving the batch does not fit", flush=True)
        if not recipe["code"]:
            return print("  no recipe fits (MISS)", flush=True)
        gradient, peak_bytes, step_s = TrainingProgram(name, recipe["code"]).measure_step()
    errors = recipe["unmodified_bytes"] / uncapped_bytes - 1, recipe["predicted_bytes"] / peak_bytes - 1
    text = f"  tuned: {format_step(gradient, step_s)}" + (f", {halved_s / step_s:.2f}×" if halved else "")
    text += "; peak predicted {:+.1%} unmodified and {:+.1%} tuned".format(*errors)
    meets_target = (not halved or halved_s >= 2 * step_s) and all(abs(each) <= 0.1 for each in errors)
    print(f"{text}{'' if meets_target else ' (MISS)'}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--gib", nargs="+", type=float, default=[6.0, 8.0, 12.0])
    parser.add_argument("--budget", type=float, default=60.0)
    parser.add_argument("--skip", nargs="*", default=[], help="kinds of change to exclude")
    options = parser.parse_args()
    for name, gib in product(options.models, options.gib):
        compare_recipe(name, gib, search_recipe(name, gib, options))


if __name__ == "__main__":
    main()
