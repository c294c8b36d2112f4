"""A credential in a hyperparameter is masked, whatever its key."""

import pytest

from wincore_nb.diagnostics.user_config import convert_config


@pytest.mark.parametrize("prefix", ["hf_", "ghp_", "sk-proj-", "github_pat_", "wandb_v1_", "eyJ"])
def test_token_under_any_key_is_masked(prefix):
    config = convert_config({"hub": prefix + "a1" * 17, "args": [f"--login={prefix}{'a1' * 17} --fast"]})
    assert config == {"hub": "<redacted>", "args": ["--login=<redacted> --fast"]}


def test_names_that_resemble_tokens_are_kept():
    config = {"source": "hf_datasets_wikitext_103_raw_version_1", "task": "mask-language-modelling-baseline"}
    assert convert_config(config) == config
