"""Reads a transformers config, and builds a model from it on the meta device."""

from __future__ import annotations

import copy
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from wincore_nb.inference.errors import format_single_line
from wincore_nb.inference.generation.models import import_transformers
from wincore_nb.inference.generation.validation import validate_int
from wincore_nb.results.formatting import format_size

_MAX_FILE_BYTES, _MAX_LAYERS = 2**23, 1000
_SUPPORTED_LAYER_TYPES = "full_attention", "sliding_attention", "chunked_attention"
_SUPPORTED_ATTENTION = "sdpa", "eager"


def read_config(source: Any) -> Any:
    """Return a copy of the config in `source`: a model, a config, a dict, a config.json or its directory."""
    if isinstance(source, (str, os.PathLike)):
        source = _read_config_file(Path(source).expanduser())
    if isinstance(source, Mapping):
        return _build_config(source)
    config = (
        source
        if isinstance(source, import_transformers().PreTrainedConfig)
        else getattr(source, "config", None)
    )
    if not isinstance(config, import_transformers().PreTrainedConfig):
        raise ValueError(
            f"config is a {type(source).__name__}, but must be a transformers config or model, "
            "a dict, or the path of a config.json."
        )
    return copy.deepcopy(config)


def _read_config_file(path: Path) -> Mapping[str, Any]:
    file = path / "config.json" if path.is_dir() else path
    if not file.is_file():
        raise FileNotFoundError(
            f"File {file} does not exist. For a model on the Hub, pass AutoConfig.from_pretrained(name)."
        )
    if file.stat().st_size > _MAX_FILE_BYTES:
        raise ValueError(
            f"{file} is {format_size(file.stat().st_size)}, too large for a config. Pass config.json."
        )
    try:
        values = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not JSON: {error}.") from None
    if not isinstance(values, dict):
        raise ValueError(f"{file} contains a {type(values).__name__}, but a config must be a JSON object.")
    return values


def _build_config(values: Mapping[str, Any]) -> Any:
    model_type = values.get("model_type")
    config_classes = import_transformers().CONFIG_MAPPING
    if not isinstance(model_type, str) or model_type not in config_classes:
        raise ValueError(
            f"The config's model_type is {model_type!r:.60}, which transformers "
            f"{import_transformers().__version__} does not define. Only built-in architectures are supported."
        )
    for name in ("num_hidden_layers", "n_layer"):
        validate_int(name, values.get(name, 1), 1, _MAX_LAYERS)
    try:
        return config_classes[model_type].from_dict(copy.deepcopy(dict(values)))
    except Exception as error:  # transformers' validators raise their own exception types
        raise ValueError(
            f"transformers rejects this {model_type} config: {format_single_line(error)}"
        ) from error


def create_unsupported_error(config: Any, reason: str) -> ValueError:
    return ValueError(f"Cannot plan memory for this {config.model_type} model: {reason}.")


class _SkipInitializationMode(TorchFunctionMode):
    """Skips the functions of `torch.nn.init`, which are slow on meta tensors and have no effect there."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(function, "__module__", None) == "torch.nn.init":
            return args[0] if args else kwargs["tensor"]
        return function(*args, **kwargs)


def build_meta_model(config: Any, dtype: torch.dtype, attention: str | None) -> Any:
    """Build the model of `config` on the meta device, or raise `ValueError` if it cannot be planned."""
    text_config = config.get_text_config(decoder=True)
    if attention not in (None, *_SUPPORTED_ATTENTION):
        raise ValueError(f"attention is {attention!r}, but must be 'sdpa' or 'eager'.")
    if config.is_encoder_decoder or type(config) not in import_transformers().MODEL_FOR_CAUSAL_LM_MAPPING:
        raise create_unsupported_error(config, "it is not a built-in transformers causal model")
    if not import_transformers().MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]._supports_default_dynamic_cache():
        raise create_unsupported_error(config, "it does not use a standard KV cache")
    if getattr(config, "quantization_config", None):
        raise create_unsupported_error(config, "the config does not determine the memory of quantized layers")
    if unsupported := sorted(
        set(getattr(text_config, "layer_types", None) or ()) - set(_SUPPORTED_LAYER_TYPES)
    ):
        raise create_unsupported_error(
            config, f"it has {unsupported[0]} layers, whose memory depends on the kernels installed"
        )
    validate_int("num_hidden_layers", getattr(text_config, "num_hidden_layers", 1), 1, _MAX_LAYERS)
    try:
        with torch.device("meta"), _SkipInitializationMode():
            model = import_transformers().AutoModelForCausalLM.from_config(
                config, dtype=dtype, attn_implementation=attention, trust_remote_code=False
            )
    except Exception as error:
        reason = f"unknown key {error}" if isinstance(error, KeyError) else format_single_line(error)
        raise create_unsupported_error(config, f"transformers cannot build it ({reason})") from error
    if any(isinstance(module, torch.nn.Conv1d) for module in model.modules()):
        raise create_unsupported_error(
            config, "it has convolutional or recurrent layers, whose memory depends on the kernels installed"
        )
    return model.eval()


def list_window_sizes(config: Any) -> list[int]:
    """Return the window size of each sliding-window attention layer."""
    layers = import_transformers().DynamicCache(config=config).layers
    return [layer.sliding_window for layer in layers if getattr(layer, "is_sliding", False)]


def format_architecture(config: Any) -> str:
    """Return text such as "32 layers, 8 KV heads for 32 query heads"."""
    text_config = config.get_text_config(decoder=True)
    heads = getattr(text_config, "num_attention_heads", None)
    kv_heads = getattr(text_config, "num_key_value_heads", None)
    parts = [f"{text_config.num_hidden_layers} layers"]
    if isinstance(kv_heads, int) and kv_heads != heads:
        parts.append(f"{kv_heads} KV head{'s' * (kv_heads != 1)} for {heads} query heads")
    if window_sizes := list_window_sizes(config):
        parts.append(f"a window of {max(window_sizes):,} tokens in {len(window_sizes)} of the layers")
    return ", ".join(parts)
