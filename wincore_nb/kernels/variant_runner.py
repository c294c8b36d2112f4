"""Holds copies of a kernel's arguments, and compares them with the reference output after a launch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from wincore_nb.kernels.fp8 import upcast_fp8

_GUARD_BYTES, _GUARD_PATTERN = 4096, 0xA5
_POISON_BYTE = 0xFF  # NaN in every floating-point format


def _view_as_bytes(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1).view(torch.uint8)


class VariantRunner:
    """Provides the arguments on which variants run, and verifies the result.

    The user's tensors are only read. Each copy lies between two guard regions that reveal out-of-bounds
    writes.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        arguments: Sequence[Any],
        names: Sequence[str],
        reference: Callable[..., object],
        rtol: float | None,
        atol: float | None,
    ) -> None:
        self._tolerance = {"rtol": rtol or 0, "atol": atol or 0} if (rtol, atol) != (None, None) else {}
        self._names = {id(value): name for value, name in zip(arguments, names, strict=True)}
        self._originals = {id(value): value.detach() for value in arguments if isinstance(value, Tensor)}
        self._guards, self._copies = {}, {}
        for key, tensor in self._originals.items():
            if not tensor.is_contiguous():
                raise ValueError(f"{self._names[key]} is not contiguous. Pass a .contiguous() tensor.")
            start = _GUARD_BYTES + tensor.data_ptr() % 16  # preserves the original's alignment
            block = tensor.new_empty(start + tensor.nbytes + _GUARD_BYTES, dtype=torch.uint8)
            self._guards[key] = block[:start], block[start + tensor.nbytes :]
            self._copies[key] = block[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        self.arguments = [self._copies.get(id(value), value) for value in arguments]
        self._outputs: set[int] = set()
        self._run_reference(reference)

    @torch.no_grad()
    def _run_reference(self, reference: Callable[..., object]) -> None:
        """Record the expected values, and find the tensors that are pure outputs."""
        self.reset_arguments()
        versions = {key: tensor._version for key, tensor in self._copies.items()}
        reference(*self.arguments)
        self._expected = {key: tensor.clone() for key, tensor in self._copies.items()}
        written = [
            key
            for key, tensor in self._copies.items()
            if tensor._version != versions[key]
            or not torch.equal(_view_as_bytes(tensor), _view_as_bytes(self._originals[key]))
        ]
        if not written:
            raise ValueError(
                "The reference wrote to none of its arguments. It must write what the kernel writes, as in "
                "lambda x, out, n: out.copy_(2 * x)."
            )
        # An output may already hold the expected values, so that a kernel that writes nothing would pass.
        # Poison each written tensor, unless the reference then gives a different result.
        for key in written:
            self._outputs.add(key)
            self.reset_arguments()
            reference(*self.arguments)
            if self.find_mismatch():
                self._outputs.remove(key)

    def reset_arguments(self) -> None:
        """Restore the inputs and guard regions, and poison the outputs."""
        for key, tensor in self._copies.items():
            for guard in self._guards[key]:
                guard.fill_(_GUARD_PATTERN)
            if key in self._outputs:
                _view_as_bytes(tensor).fill_(_POISON_BYTE)
            else:
                tensor.copy_(self._originals[key])

    def find_mismatch(self) -> str | None:
        """Describe the first out-of-bounds write or difference from the reference, or return None."""
        for key, tensor in self._copies.items():
            name = self._names[key]
            if any((guard != _GUARD_PATTERN).any() for guard in self._guards[key]):
                return f"it writes outside {name}"
            try:
                actual, expected = upcast_fp8(tensor), upcast_fp8(self._expected[key])
                torch.testing.assert_close(actual, expected, equal_nan=True, **self._tolerance)  # type: ignore[arg-type]
            except AssertionError as error:
                count = str(error).partition("Mismatched elements: ")[2].partition(" (")[0]
                return f"{name} differs from the reference" + (f" in {count} elements" if count else "")
        return None
