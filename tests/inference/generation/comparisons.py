"""Runs short comparisons, and reads the state that they must leave unchanged."""

import logging
import os
import threading

import torch

from wincore_nb.inference import compare_generation

NEW_TOKENS = 8


def compare_quickly(model, prompts, backends="dynamic", **options):
    options = {"new_tokens": NEW_TOKENS, "repeats": 1, "progress": False} | options
    return compare_generation(model, prompts, backends=backends, **options)


def generate_directly(model, ids, new_tokens=NEW_TOKENS, **options):
    return model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=new_tokens, **options)


def generate_without_eos(model, ids, new_tokens=NEW_TOKENS, **options):
    return generate_directly(model, ids, new_tokens, eos_token_id=None, **options)[:, ids.shape[1] :].tolist()


def get_model_state(model):
    return (
        {
            name: (t.data_ptr(), t.tolist(), t.requires_grad)
            for name, t in model.state_dict(keep_vars=True).items()
        },
        [(m.training, sorted(vars(m)), len(m._forward_hooks)) for m in model.modules()],
        model.config.to_dict(),
        model.config._attn_implementation,
        model.generation_config.to_dict(),
    )


def get_global_state():
    return (
        [s.tolist() for s in (torch.get_rng_state(), *torch.cuda.get_rng_state_all())],
        os.environ.get("TOKENIZERS_PARALLELISM"),
        logging.getLogger("transformers").level,
        torch.backends.cuda.flash_sdp_enabled(),
        [t for t in threading.enumerate() if "generation" in t.name],
    )
