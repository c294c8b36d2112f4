"""Private torch names, resolved on first use.

A torch release may remove any of these. Lazy resolution limits the damage to the feature that uses the
name, and `tests/_torch/test_private_api.py` reports which ones changed. Names in `CUDA_PATHS` are missing
from CPU builds, so read them as `private_api.name` where they are called; do not import them.
"""

from __future__ import annotations

from pkgutil import resolve_name
from typing import Any

# The name in this module -> "module" or "module:attribute" in torch.
PATHS = {
    "reset_code": "torch._C._dynamo.eval_frame:reset_code",
    "RecordFunctionFast": "torch._C._profiler:_RecordFunctionFast",
    "DisableTorchFunction": "torch._C:DisableTorchFunction",
    "are_functorch_transforms_active": "torch._C:_are_functorch_transforms_active",
    "get_current_graph_task_id": "torch._C:_current_graph_task_id",
    "get_dispatch_mode": "torch._C:_get_dispatch_mode",
    "FAKE_MODE_KEY": "torch._C:_TorchDispatchModeKey.FAKE",
    "AUTOCAST_CUDA_KEY": "torch._C:DispatchKey.AutocastCUDA",
    "set_allocator_settings": "torch._C:_accelerator_setAllocatorSettings",
    "get_sequence_number": "torch.autograd:_get_sequence_nr",
    "get_current_autograd_node": "torch._C:_current_autograd_node",
    "is_forward_grad_enabled": "torch._C:_is_fwd_grad_enabled",
    "get_function_stack_length": "torch._C:_len_torch_function_stack",
    "pop_function_mode": "torch._C:_pop_torch_function_stack",
    "push_function_mode": "torch._C:_push_on_torch_function_stack",
    "set_version_counters": "torch._C._autograd:_unsafe_set_version_counter",
    "DeviceContext": "torch.utils._device:DeviceContext",
    "wrapped_module_call": "torch.nn:Module._wrapped_call_impl",
    "global_hooks_with_kwargs": "torch.nn.modules.module:_global_forward_hooks_with_kwargs",
    "make_wrapper_subclass": "torch:Tensor._make_wrapper_subclass",
    "get_saved_tensors_hooks": "torch._C._autograd:_top_saved_tensors_default_hooks",
    "foreach_supported_types": "torch.optim.optimizer:_foreach_supported_types",
    "get_tracing_state": "torch._C:_get_tracing_state",
    "has_storage": "torch._C:_has_storage",
    "is_tracing": "torch._C:_is_tracing",
    "get_dispatch_stack_length": "torch._C:_len_torch_dispatch_stack",
    "dynamo_counters": "torch._dynamo.utils:counters",
    "OptimizedModule": "torch._dynamo:OptimizedModule",
    "dynamo_config": "torch._dynamo.config",
    "dynamo_convert_frame": "torch._dynamo.convert_frame",
    "dynamo_eval_frame": "torch._dynamo.eval_frame",
    "inductor_async_compile": "torch._inductor.async_compile",
    "inductor_codecache": "torch._inductor.codecache",
    "inductor_compile_fx": "torch._inductor.compile_fx",
    "inductor_scheduler": "torch._inductor.scheduler",
    "ExceptionWrapper": "torch._utils:ExceptionWrapper",
    "run_on_profiler_stop": "torch.autograd.profiler:_run_on_profiler_stop",
    "prepare_trace": "torch.autograd.profiler:profile._prepare_trace",
    "forward_ad": "torch.autograd.forward_ad",
    "autograd_engine": "torch.autograd:Variable._execution_engine",
    "engine_run_backward": "torch.autograd.graph:_engine_run_backward",
    "get_storage_use_count": "torch._C:_storage_Use_Count",
    "disable_profiler": "torch.autograd:_disable_profiler",
    "enable_record_function": "torch.autograd:_enable_record_function",
    "is_profiler_enabled": "torch.autograd:_profiler_enabled",
    "is_avx512_bf16_supported": "torch.cpu:_is_avx512_bf16_supported",
    "get_device_index": "torch.cuda._utils:_get_device_index",
    "sleep_on_gpu": "torch.cuda:_sleep",
    "BatchNormBase": "torch.nn.modules.batchnorm:_BatchNorm",
    "NormBase": "torch.nn.modules.batchnorm:_NormBase",
    "DropoutNd": "torch.nn.modules.dropout:_DropoutNd",
    "module_call_impl": "torch.nn:Module._call_impl",
    "enable_legacy_profiler": "torch.autograd:_enable_profiler_legacy",
    "disable_legacy_profiler": "torch.autograd:_disable_profiler_legacy",
    "ConvNd": "torch.nn.modules.conv:_ConvNd",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "tree_flatten": "torch.utils._pytree:tree_flatten",
    "get_default_store": "torch.distributed.distributed_c10d:_get_default_store",
    "tree_map_only": "torch.utils._pytree:tree_map_only",
    "tree_unflatten": "torch.utils._pytree:tree_unflatten",
    "worker_loop": "torch.utils.data._utils.worker:_worker_loop",
    "loader_worker": "torch.utils.data._utils.worker",
    "MapDatasetFetcher": "torch.utils.data._utils.fetch:_MapDatasetFetcher",
    "BaseDataLoaderIter": "torch.utils.data.dataloader:_BaseDataLoaderIter",
    "MultiProcessingDataLoaderIter": "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter",
    "foreach_copy_": "torch:_foreach_copy_",
    "flatten_dense_tensors": "torch._utils:_flatten_dense_tensors",
    "foreach_mul": "torch:_foreach_mul",
    "foreach_mul_": "torch:_foreach_mul_",
    "foreach_norm": "torch:_foreach_norm",
    "foreach_check_finite_": "torch:_amp_foreach_non_finite_check_and_unscale_",
    "fused_sdp_choice": "torch:_fused_sdp_choice",
    "scaled_mm": "torch:_scaled_mm",
    "is_mkldnn_fp16_supported": "torch:ops.mkldnn._is_mkldnn_fp16_supported",
    "open_zipfile_writer": "torch:serialization._open_zipfile_writer",
}
CUDA_PATHS = {
    "cudnn": "torch._C:_cudnn",
    "empty_host_cache": "torch._C:_host_emptyCache",
    "get_arch_flags": "torch._C:_cuda_getArchFlags",
    "get_current_raw_stream": "torch._C:_cuda_getCurrentRawStream",
    "get_current_cuda_device": "torch._C:_cuda_getDevice",
    "has_primary_context": "torch._C:_cuda_hasPrimaryContext",
    "is_memory_history_enabled": "torch._C:_cuda_isHistoryEnabled",
}


def __getattr__(name: str) -> Any:
    path = PATHS.get(name) or CUDA_PATHS.get(name)
    if path is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = resolve_name(path)  # cached, because some are called at every training step
    return value
