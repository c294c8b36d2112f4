"""Proposes the changes to try on a training loop.

Each `_propose_*` function takes the loop and the best recipe so far. It returns candidate changes, or a
string that explains why none applies. To add a kind, register it in `CANDIDATE_GENERATORS`,
`recipe.KINDS_IN_CODE_ORDER`, the search orders in `search_order.py` and the help text in
`_utils/tune_options.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from wincore_nb._torch import private_api
from wincore_nb._torch.private_api import OptimizedModule
from wincore_nb._torch.tensor_tree import list_tensors
from wincore_nb.compile.fronts import SafeFunction
from wincore_nb.memory.usage import uses_async_allocator
from wincore_nb.precision import get_device_capabilities, plan_precision
from wincore_nb.precision.autocast import is_tf32_enabled
from wincore_nb.precision.optimize import AutocastForward
from wincore_nb.tune import changes, loader_candidates
from wincore_nb.tune.graphs import GraphedForward
from wincore_nb.tune.loss_prefetch import is_loss_prefetched
from wincore_nb.tune.optimizer_graph import find_update_graph_obstacle, get_graphed_update
from wincore_nb.tune.recipe import IN_USE, NEEDS_CUDA, Proposal, Recipe, RecipeChange
from wincore_nb.tune.training_loop import TrainingLoop

_ALREADY_COMPILED = "the model is already compiled or captured in a CUDA graph"
_SEVERAL_DEVICES = "the model is on several devices"
_MAX_DISTINCT_BLOCKS, _MIN_BLOCK_REPEATS, _MIN_BLOCK_WEIGHT_FRACTION = 2, 3, 0.4
ATTENTION_BACKEND_LABELS = {
    "CUDNN_ATTENTION": "cuDNN attention",
    "FLASH_ATTENTION": "Flash attention",
    "EFFICIENT_ATTENTION": "Memory-efficient attention",
    "MATH": "Plain attention",
}


def _iter_forward_wrappers(loop: TrainingLoop) -> Iterator[Any]:
    """Yield the model's `forward` and each function that it wraps, outermost first."""
    forward: Any = loop.model.forward
    while forward is not None:
        yield forward
        forward = getattr(forward, "__wrapped__", None)


def _has_wrapper(loop: TrainingLoop, wrapper_class: type) -> bool:
    return any(isinstance(wrapper, wrapper_class) for wrapper in _iter_forward_wrappers(loop))


def _is_compiled_or_graphed(loop: TrainingLoop) -> bool:
    """Return whether a change inside the model would have no effect, or invalidate the user's compiled
    graphs.
    """
    return loop.inspection.is_compiled or _has_wrapper(loop, GraphedForward)


def _uses_half_precision(loop: TrainingLoop) -> bool:
    return loop.inspection.uses_half_precision or _has_wrapper(loop, AutocastForward)


def _format_optimizer_arguments(loop: TrainingLoop) -> str:
    return "".join(f", {{optimizer{i}}}" for i in range(len(loop.inspection.optimizers)))


def _repeat_for_models(loop: TrainingLoop, line: str) -> str:
    """Return `line`, which refers to {model}, followed by a copy for each further model."""
    return "\n".join([line, *(line.replace("{model}", f"{{model{i}}}") for i in range(1, len(loop.models)))])


def _propose_tf32(loop: TrainingLoop, recipe: Recipe) -> Proposal:
    if not any(get_device_capabilities(device).has_tf32 for device in loop.devices):
        return "needs an NVIDIA GPU of compute capability 8.0 or higher"
    if is_tf32_enabled(in_cudnn=False):
        return IN_USE
    if _uses_half_precision(loop):
        return "the model already runs in fp16 or bf16"
    return [RecipeChange("tf32", "TF32", 'torch.set_float32_matmul_precision("high")')]


def _propose_amp(loop: TrainingLoop, recipe: Recipe) -> Proposal:
    if _uses_half_precision(loop):
        return IN_USE
    plan, *other_plans = (plan_precision("mixed", device) for device in loop.devices)
    if any(other.mode != plan.mode for other in other_plans):
        return "the model's devices need different 16-bit types"
    if not plan.uses_autocast:
        return "this device has no fast 16-bit arithmetic"
    if all(weight.dtype != torch.float32 for weight in loop.weights):
        return "no weight is in fp32"
    if plan.uses_scaler and not loop.inspection.optimizers:
        return "fp16 needs loss scaling, and the step has no optimizer"
    has_recurrent_layer = any(map(loop.inspection.has_operator, ("CudnnRnn", "MiopenRnn")))
    if not (plan.overrides_recurrent_layers and has_recurrent_layer):
        return [_build_amp_change(loop, plan.mode)]
    # bf16 leaves these layers in fp32. A Trainer's own bf16 option would run them in fp16, without scaling.
    bf16_change = replace(_build_amp_change(loop, plan.mode), requires_code=True)
    return [_build_amp_change(loop, "fp16"), bf16_change] if loop.inspection.optimizers else [bf16_change]


def _build_amp_change(loop: TrainingLoop, mode: str) -> RecipeChange:
    code = _repeat_for_models(loop, f'wc.precision.optimize_model({{model}}, "{mode}", memory_format="keep")')
    if mode == "fp16":
        code += f"\nwc.tune.scale_losses({_format_optimizer_arguments(loop).removeprefix(', ')})"
    return RecipeChange("amp", f"AMP in {mode}", code)


def _propose_channels_last(loop: TrainingLoop, recipe: Recipe) -> Proposal:
    if not (weights := changes.list_convolution_weights(nn.ModuleList(loop.models))):
        return "the model has no 2-D or 3-D convolution"
    if all(w.is_contiguous(memory_format=changes.get_channels_last_format(w)) for w in weights):
        return IN_USE
    line = f"wc.tune.channels_last({{model}}{_format_optimizer_arguments(loop)})"
    return [RecipeChange("channels_last", "Channels-last", _repeat_for_models(loop, line))]


def _propose_cudnn_benchmark(loop: TrainingLoop, recipe: Recipe) -> Proposal:
    if loop.device.type != "cuda":
        return NEEDS_CUDA
    if torch.backends.cudnn.benchmark:
        return IN_USE
    is_convolution = (isinstance(layer, private_api.ConvNd) for layer in loop.model.modules())
    if not (loop.inspection.has_operator("Convolution") or any(is_convolution)):
        return "the model has no convolution"
    if not loop.has_fixed_shapes:
        return "batches differ in shape, and each shape would be benchmarked"
    if torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled():
        return "deterministic algorithms are enabled"
    code = "torch.backends.cudnn.benchmark = True  # must precede the first step, so restart Python"
    return [RecipeChange("cudnn", "cuDNN benchmark", code)]


def _propose_fused_optimizer(loop: TrainingLoop, recipe: Recipe) -> Proposal:
    lines, reason = [], "the step has no optimizer"
    for index, optimizer in enumerate(loop.inspection.optimizers):
        fused = all(group.get("fused") for group in optimizer.param_groups)
        if obstacle := IN_USE if fused else changes.find_fusion_obstacle(optimizer):
            reason = obstacle
        else:
            lines.append(f"wc.tune.fuse({{optimizer{index}}})")
    return [RecipeChange("fused", "Fused optimizer", "\n".join(lines))] if lines else reason


def _propose_attention_backends(loop: TrainingLoop, recipe: Recipe) -> Proposal:
    model, used_backends = loop.model, loop.inspection.attention_backends
    if _is_compiled_or_graphed(loop):
        return _ALREADY_COMPILED
    if not used_backends:
        implementation = getattr(getattr(model, "config", None), "_attn_implementation", None)
        if implementation == "eager" and getattr(model, "_supports_sdpa", False):
            return [RecipeChange("attention", "SDPA attention", '{model}.set_attn_implementation("sdpa")')]
        return "the step does not call scaled_dot_product_attention"
    fast_backends = list(ATTENTION_BACKEND_LABELS)[:3] if loop.device.type == "cuda" else ["FLASH_ATTENTION"]
    candidate_changes = []
    # Later backends stay enabled, for inputs that the preferred one does not support. Earlier ones are
    # disabled, because torch sets its own priority order at the first call in a process.
    for index, backend in enumerate(fast_backends):
        order = ", ".join(f'"{name}"' for name in fast_backends[index:])
        code = _repeat_for_models(loop, f"wc.tune.prefer_attention({{model}}, {order})")
        candidate_changes.append(RecipeChange("attention", ATTENTION_BACKEND_LABELS[backend], code))
    return candidate_changes


def _propose_compile(loop: TrainingLoop, recipe: Recipe) -> Proposal:
    if loop.inspection.is_compiled or _has_wrapper(loop, SafeFunction):
        return IN_USE
    if _has_wrapper(loop, GraphedForward):
        return "the model is already captured in a CUDA graph"
    # With automatic dynamic shapes, an incomplete last batch would switch every batch to slower kernels.
    dynamic_argument = ", dynamic=False" if loop.has_fixed_shapes else ", dynamic=True"
    line = f"{{model}}.forward = wc.safe_compile({{model}}.forward{dynamic_argument})"
    whole_model = RecipeChange("compile", "safe_compile", _repeat_for_models(loop, line))
    if len(loop.models) > 1 or not _consists_of_equal_blocks(loop.model):
        return [whole_model]
    code = f"wc.tune.compile_blocks({{model}}{dynamic_argument})"
    return [RecipeChange("compile", "safe_compile by block", code), whole_model]


def _consists_of_equal_blocks(model: nn.Module) -> bool:
    """Return whether a few distinct blocks, each repeated, hold much of the weights outside embeddings."""
    blocks = changes.find_repeated_blocks(model)
    distinct_count = len(set(map(repr, blocks)))
    embeddings = [layer for layer in model.modules() if isinstance(layer, nn.Embedding)]
    block_size, embedding_size, total_size = (
        sum(weight.numel() for weight in nn.ModuleList(modules).parameters())
        for modules in (blocks, embeddings, [model])
    )
    return 0 < distinct_count <= min(
        _MAX_DISTINCT_BLOCKS, len(blocks) / _MIN_BLOCK_REPEATS
    ) and block_size >= _MIN_BLOCK_WEIGHT_FRACTION * (total_size - embedding_size)


def _propose_cuda_graphs(loop: TrainingLoop, recipe: Recipe) -> Proposal:
    if loop.device.type != "cuda":
        return NEEDS_CUDA
    if _has_wrapper(loop, GraphedForward):
        return IN_USE
    if len(loop.devices) > 1:
        return _SEVERAL_DEVICES
    if not loop.has_fixed_shapes:
        return "batches differ in shape"
    if loop.inspection.is_compiled and not (
        isinstance(loop.model, OptimizedModule) or _has_wrapper(loop, SafeFunction)
    ):
        return 'the model runs inside compiled code, which has mode="reduce-overhead" for this'
    return [RecipeChange("graphs", "CUDA graphs", "{model}.forward = wc.tune.graphed({model})")]


def _propose_optimizer_graph(loop: TrainingLoop, recipe: Recipe) -> Proposal:
    if loop.device.type != "cuda":
        return NEEDS_CUDA
    if "graphs" not in recipe and not _has_wrapper(loop, GraphedForward):
        return "it needs the constant gradient addresses of a model that replays CUDA graphs"
    lines, reason = [], "the step has no optimizer"
    for index, optimizer in enumerate(loop.inspection.optimizers):
        if obstacle := IN_USE if get_graphed_update(optimizer) else find_update_graph_obstacle(optimizer):
            reason = obstacle
        else:
            lines.append(f"wc.tune.graph_optimizer({{optimizer{index}}})")
    return (
        [RecipeChange("optimizer_graph", "Optimizer in a CUDA graph", "\n".join(lines))] if lines else reason
    )


def _propose_single_threaded_backward(loop: TrainingLoop, recipe: Recipe) -> Proposal:
    if loop.device.type != "cuda":
        return NEEDS_CUDA
    if len(loop.devices) > 1:
        return _SEVERAL_DEVICES
    if not torch.autograd.is_multithreading_enabled():
        return IN_USE
    code = "torch.autograd.set_multithreading_enabled(False)"
    return [RecipeChange("backward_thread", "Single-threaded backward", code)]


def _propose_loss_prefetch(loop: TrainingLoop, recipe: Recipe) -> Proposal:
    if loop.device.type != "cuda":
        return NEEDS_CUDA
    if is_loss_prefetched():
        return IN_USE
    return [RecipeChange("loss_prefetch", "Prefetched loss", "wc.tune.prefetch_loss()")]


def _propose_checkpointing(loop: TrainingLoop, recipe: Recipe) -> Proposal:
    model = loop.model
    if _is_compiled_or_graphed(loop):
        return _ALREADY_COMPILED
    blocks = changes.find_repeated_blocks(model)
    if any(isinstance(block.forward, changes.Recomputed) for block in blocks) or any(
        vars(layer).get("gradient_checkpointing") for layer in model.modules()
    ):
        return IN_USE
    if getattr(model, "supports_gradient_checkpointing", False):  # transformers also disables the KV cache
        method_prefix = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
        code = f"{{model}}.{method_prefix}_checkpointing_enable(dict(use_reentrant=False))"
    elif blocks:
        code = "wc.tune.checkpoint_blocks({model})"
    else:
        return "the model has no repeated blocks"
    return [RecipeChange("checkpointing", "Activation checkpointing", code)]


def _propose_largest_batch(loop: TrainingLoop, recipe: Recipe) -> Proposal:
    """Propose a placeholder, whose size `evaluate_largest_batch` determines."""
    if loop.device.type != "cuda":
        return "out-of-memory errors are recoverable only on a CUDA GPU"
    if len(loop.devices) > 1:
        return _SEVERAL_DEVICES
    if uses_async_allocator():
        return "peak memory cannot be measured under cudaMallocAsync"
    if isinstance(loader := loader_candidates.get_rebuildable_loader(loop), str):
        return loader
    if _is_compiled_or_graphed(loop):
        return _ALREADY_COMPILED
    if not any(t.shape[:1] == (loader.batch_size,) for t in list_tensors(loop.batches[0])):
        return "no tensor of a batch has batch_size rows"
    return [RecipeChange("batch", "Largest batch")]


# Kind -> the label to show if it is skipped, and the function that proposes its changes.
CANDIDATE_GENERATORS: dict[str, tuple[str, Callable[[TrainingLoop, Recipe], Proposal]]] = {
    "resident": ("Dataset in device memory", loader_candidates.propose_resident_dataset),
    "workers": ("Workers", loader_candidates.propose_workers),
    "pinning": ("Pinned batches", loader_candidates.propose_pinning),
    "prefetch": ("Prefetch to the GPU", loader_candidates.propose_prefetcher),
    "queue": ("prefetch_factor", loader_candidates.propose_prefetch_factor),
    "tf32": ("TF32", _propose_tf32),
    "amp": ("AMP", _propose_amp),
    "channels_last": ("Channels-last", _propose_channels_last),
    "fused": ("Fused optimizer", _propose_fused_optimizer),
    "attention": ("Attention back end", _propose_attention_backends),
    "graphs": ("CUDA graphs", _propose_cuda_graphs),
    "optimizer_graph": ("Optimizer in a CUDA graph", _propose_optimizer_graph),
    "backward_thread": ("Single-threaded backward", _propose_single_threaded_backward),
    "loss_prefetch": ("Prefetched loss", _propose_loss_prefetch),
    "checkpointing": ("Activation checkpointing", _propose_checkpointing),
    "batch": ("Largest batch", _propose_largest_batch),
    "cudnn": ("cuDNN benchmark", _propose_cudnn_benchmark),
    "compile": ("safe_compile", _propose_compile),
}
