"""Serializes cached values. A record is JSON plus raw buffers, so decoding one cannot execute code.

In the JSON header, a scalar is stored as is, and any other value is a node `[tag, *fields]`. For a
value with a buffer, the first two fields are the buffer's offset and size in bytes.
"""

from __future__ import annotations

import json
import sys
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.lib.format import descr_to_dtype, dtype_to_descr

from wincore_nb._torch.tensor_layout import has_dense_layout

BytesLike = bytes | memoryview
_ALIGNMENT_BYTES = 16
_LENGTH_BYTES = 4
_MAX_DEPTH = 100
_JSON_TYPES = frozenset({type(None), bool, int, float, str})
_COLLECTIONS = {cls.__name__: cls for cls in (list, tuple, set, frozenset, torch.Size)}
_MAPPINGS = {cls.__name__: cls for cls in (dict, OrderedDict)}
_TAGS = {cls: tag for tag, cls in (_COLLECTIONS | _MAPPINGS).items()}
_DTYPES = {str(dtype)[6:]: dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_parse_json = json.JSONDecoder().raw_decode


class UncacheableError(TypeError):
    """The computed value contains an object that `DiskCache` cannot restore exactly.

    Args:
        problem: The unsupported object and the remedy.
        key_path: The subscripts that lead to the object, such as `['image'][0]`.
    """

    def __init__(self, problem: str, key_path: str = "") -> None:
        super().__init__(problem)
        self.problem, self.key_path = problem, key_path

    def __str__(self) -> str:
        return (
            f"DiskCache cannot store value{self.key_path}: {self.problem} It supports CPU tensors, NumPy "
            "arrays, PIL images, numbers, strings, bytes, paths and None, and lists, tuples, sets and dicts "
            "of those."
        )


def get_raw_bytes(data: torch.Tensor | np.ndarray) -> memoryview:
    """Return the elements of `data` in row-major order, without the rest of the storage that it views."""
    if not isinstance(data, torch.Tensor):
        return np.ascontiguousarray(data).reshape(-1).view(np.uint8).data if data.nbytes else memoryview(b"")
    flat = data.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return flat.as_strided([flat.numel()], [1]).view(torch.uint8).numpy().data


def encode_value(value: Any) -> list[BytesLike]:
    """Return the parts of a record: the JSON header, prefixed with its length, and the buffers.

    Raises:
        UncacheableError: If `value` contains an unsupported type.
    """
    encoder = _ValueEncoder()
    return [encode_header(encoder.encode_node(value, 0)), *encoder.parts]


def encode_header(content: Any) -> bytes:
    """Return `content` as length-prefixed JSON, padded so that the buffers after it stay aligned."""
    text = json.dumps(content, separators=(",", ":")).encode()
    text += b" " * (-(_LENGTH_BYTES + len(text)) % _ALIGNMENT_BYTES)
    return len(text).to_bytes(_LENGTH_BYTES, "little") + text


def decode_header(record: memoryview) -> tuple[Any, memoryview]:
    """Return the content of the header at the start of `record`, and the remainder of `record`."""
    end = _LENGTH_BYTES + int.from_bytes(record[:_LENGTH_BYTES], "little")
    return _parse_json(str(record[_LENGTH_BYTES:end], "ascii"))[0], record[end:]


class _ValueEncoder:
    """Builds the header nodes of one value and collects its buffers in `parts`."""

    def __init__(self) -> None:
        self.parts: list[BytesLike] = []
        self._size_bytes = 0

    def encode_node(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if cls in _JSON_TYPES:
            return value
        if depth > _MAX_DEPTH:
            raise UncacheableError(f"it is nested over {_MAX_DEPTH} levels deep, or contains itself.")
        if cls is torch.Tensor:
            return [
                "tensor",
                *self._append_buffer(_get_tensor_bytes(value)),
                str(value.dtype)[6:],
                list(value.shape),
            ]
        if cls in (np.ndarray, np.memmap) or isinstance(value, np.generic):
            if value.dtype.hasobject:
                raise UncacheableError("it is an array of Python objects. Convert it with .tolist().")
            tag = "scalar" if isinstance(value, np.generic) else "array"
            array = np.asarray(value)
            dtype_node = self.encode_node(dtype_to_descr(array.dtype), depth + 1)
            return [tag, *self._append_buffer(get_raw_bytes(array)), dtype_node, list(array.shape)]
        if tag := _TAGS.get(cls, ""):
            return [tag, *self._encode_children(value, tag in _MAPPINGS, depth + 1)]
        if cls in (bytes, bytearray):
            return [cls.__name__, *self._append_buffer(bytes(value))]
        if cls is complex:
            return ["complex", value.real, value.imag]
        if isinstance(value, Path):
            return ["path", str(value)]
        if (pillow := sys.modules.get("PIL.Image")) and isinstance(value, pillow.Image):
            return self._encode_image(value, depth + 1)
        raise UncacheableError(f"it is a {cls.__name__}. Return its contents, and rebuild it outside fn.")

    def _encode_children(self, value: Any, is_mapping: bool, depth: int) -> list[Any]:
        if not is_mapping and _JSON_TYPES.issuperset(map(type, value)):
            return list(value)
        nodes = []
        for key, item in value.items() if is_mapping else enumerate(value):
            try:
                nodes += [self.encode_node(key, depth)] if is_mapping else []
                nodes.append(self.encode_node(item, depth))
            except UncacheableError as error:
                error.key_path = f"[{key!r}]{error.key_path}"[:200]
                raise
        return nodes

    def _append_buffer(self, data: BytesLike) -> tuple[int, int]:
        """Append `data` at an aligned offset, and return that offset and its size in bytes."""
        if padding := -self._size_bytes % _ALIGNMENT_BYTES:
            self.parts.append(bytes(padding))
        start = self._size_bytes + padding
        self.parts.append(data)
        self._size_bytes = start + len(data)
        return start, len(data)

    def _encode_image(self, image: Any, depth: int) -> list[Any]:
        if getattr(image, "is_animated", False):
            raise UncacheableError("it is an image with several frames. Return a list of frame.copy().")
        pixels, info = self._append_buffer(image.tobytes()), ["dict"]
        for key, item in image.info.items():
            with suppress(UncacheableError):  # such as the fractions of a TIFF's resolution
                info += [self.encode_node(key, depth), self.encode_node(item, depth)]
        palette = image.palette and [image.palette.mode, image.getpalette(image.palette.mode)]
        return ["image", *pixels, image.mode, list(image.size), palette, info]


def _get_tensor_bytes(tensor: torch.Tensor) -> memoryview:
    if not tensor.is_cpu:
        raise UncacheableError(f"it is a tensor on {tensor.device}. Return it with .cpu().")
    if tensor.requires_grad:
        raise UncacheableError("it is a tensor that requires grad. Return it with .detach().")
    if not has_dense_layout(tensor):
        raise UncacheableError("it is a sparse, quantized or nested tensor. Return its dense parts.")
    return get_raw_bytes(tensor)


def decode_value(record: memoryview) -> Any:
    """Return the value in `record`.

    Large arrays are views of `record`, so it must be writable and the caller must not reuse it.
    """
    return _decode_node(*decode_header(record))


def _decode_node(node: Any, data: memoryview) -> Any:
    return _DECODERS[node[0]](node, data) if type(node) is list else node


def _get_buffer(node: list[Any], data: memoryview) -> memoryview:
    part = data[node[1] : node[1] + node[2]]
    # Copy a small buffer, so that retaining a label does not retain its whole sample.
    return memoryview(bytearray(part)) if 16 * node[2] < len(data) else part


def _decode_tensor(node: list[Any], data: memoryview) -> torch.Tensor:
    dtype, shape = _DTYPES[node[3]], node[4]
    if not node[2]:
        return torch.empty(0, dtype=dtype, device="cpu").view(shape)
    flat = torch.frombuffer(_get_buffer(node, data), dtype=dtype)
    return flat if len(shape) == 1 else flat.resize_(shape)  # unlike view(), the result has no `_base`


def _decode_array(node: list[Any], data: memoryview) -> Any:
    dtype = np.dtype(node[3]) if type(node[3]) is str else descr_to_dtype(_decode_node(node[3], data))
    if dtype.hasobject:
        raise ValueError(f"Cannot decode dtype {dtype} from raw bytes: it contains Python objects.")
    return np.ndarray(node[4], dtype, _get_buffer(node, data))


def _decode_image(node: list[Any], data: memoryview) -> Any:
    image = import_module("PIL.Image").frombytes(node[3], tuple(node[4]), bytes(_get_buffer(node, data)))
    if node[5]:
        image.putpalette(node[5][1], node[5][0])
    image.info = _decode_node(node[6], data)
    return image


def _decode_collection(node: list[Any], data: memoryview) -> Any:
    items = [_decode_node(item, data) if type(item) is list else item for item in node[1:]]
    if node[0] in _MAPPINGS:
        return _MAPPINGS[node[0]](zip(items[::2], items[1::2], strict=True))
    return _COLLECTIONS[node[0]](items)


_DECODERS: dict[str, Callable[[list[Any], memoryview], Any]] = {
    **dict.fromkeys(_TAGS.values(), _decode_collection),
    "tensor": _decode_tensor,
    "array": _decode_array,
    "scalar": lambda node, data: _decode_array(node, data)[()],
    "image": _decode_image,
    "bytes": lambda node, data: bytes(_get_buffer(node, data)),
    "bytearray": lambda node, data: bytearray(_get_buffer(node, data)),
    "complex": lambda node, _: complex(node[1], node[2]),
    "path": lambda node, _: Path(node[1]),
}
