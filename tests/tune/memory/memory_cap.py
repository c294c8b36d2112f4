"""Gives the CPU the hard memory limit and the default optimizer implementation of a GPU."""

import weakref
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from wincore_nb.tune.memory import session


class MemoryCap(TorchDispatchMode):
    """Raises `torch.OutOfMemoryError` from the operator whose result would exceed `limit_bytes`.

    The result of `tensor.to("cpu")` stands for a copy in RAM, and is not counted.
    """

    def __init__(self, limit_bytes):
        super().__init__()
        self.limit_bytes, self.allocated_bytes = limit_bytes, 0
        self._storages, self._is_copying_to_ram = {}, False

    @contextmanager
    def emulate_gpu(self, reported_bytes=None):
        """`reported_bytes` is the memory that the search is told it has, by default the true limit."""
        convert = torch.Tensor.to

        def convert_tensor(tensor, *args, **kwargs):
            self._is_copying_to_ram = bool(args) and isinstance(args[0], str) and args[0] == "cpu"
            try:
                return convert(tensor, *args, **kwargs)
            finally:
                self._is_copying_to_ram = False

        with ExitStack() as stack:
            stack.enter_context(patch.object(torch.Tensor, "to", convert_tensor))
            available_bytes = reported_bytes or self.limit_bytes
            stack.enter_context(patch.object(session, "_reserve_memory", lambda *_: available_bytes))
            stack.enter_context(
                patch("torch.optim.optimizer._get_foreach_kernels_supported_devices", lambda: ["cpu"])
            )
            # Samples of the weights must stay a small part of them, as they are in a large model.
            stack.enter_context(patch("wincore_nb.tune.update_error._SAMPLES_PER_TENSOR", 32))
            yield stack.enter_context(self)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if not (operator.is_view or operator._schema.is_mutable or self._is_copying_to_ram):
            for tensor in tree_leaves(result):
                if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided:
                    self._track_storage(tensor.untyped_storage())
        return result

    def _track_storage(self, storage):
        if (key := id(storage)) not in self._storages:
            block = self.allocate_block(storage.nbytes())
            self._storages[key] = weakref.ref(
                storage, lambda _: (self._storages.pop(key), self.release_block(block))
            )

    def allocate_block(self, size_bytes):
        if self.allocated_bytes + size_bytes > self.limit_bytes:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size_bytes} B. GPU 0")
        self.allocated_bytes += size_bytes
        return size_bytes

    def release_block(self, size_bytes):
        self.allocated_bytes -= size_bytes
