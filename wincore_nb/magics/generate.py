"""Implements `%infer --generate` and `%infer --plan`."""

from __future__ import annotations

import re
from argparse import SUPPRESS
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from IPython.core.error import UsageError
from IPython.core.magic_arguments import MagicArgumentParser

import wincore_nb as wc
from wincore_nb.magics.arguments import (
    convert_usage_errors,
    evaluate_expression,
    parse_arguments,
    parse_count,
    parse_memory_size,
)

HELP = """\
Benchmark generation with a transformers causal model, or plan its memory usage::

    %infer --generate model input_ids
    best = %infer --generate model --text "Once upon a time" --tokenizer tokenizer --draft small
    %infer --generate model batch --new-tokens 128 --temperature 0.7 --backends static,compile,attention
    %infer --plan model --length 4096
    %infer --plan llama/config.json --sequences 8 --memory 24GiB --dtype bf16

`%infer --generate --help` and `%infer --plan --help` list their options.
"""


def _create_base_parser(mode: str) -> MagicArgumentParser:
    parser = MagicArgumentParser(f"infer {mode}", argument_default=SUPPRESS)
    parser.add_argument(
        "--new-tokens", type=parse_count, metavar="N", help="tokens to generate; 64 by default"
    )
    return parser


def _create_generate_parser() -> MagicArgumentParser:
    parser = _create_base_parser("--generate")
    add = parser.add_argument
    add("model", help="a transformers causal model")
    add("prompts", nargs="?", help="token ids, a tokenizer's output, or a variable that contains text")
    add("--text", action="append", help="a prompt, instead of PROMPTS; repeat the option for a batch")
    add("--tokenizer", metavar="EXPR", help="the tokenizer for text prompts")
    add("--draft", metavar="EXPR", help="a small model with the same tokenizer, for speculative decoding")
    add("--backends", metavar="A,B", help="such as static,compile,paged,continuous,attention; all by default")
    add("--generation-config", metavar="EXPR", help="a GenerationConfig; the model's by default")
    add("--sample", dest="do_sample", action="store_true", help="sample; implied by the next four options")
    add("--temperature", type=float, metavar="T")
    add("--top-k", type=int, metavar="K")
    add("--top-p", type=float, metavar="P")
    add("--min-p", type=float, metavar="P")
    add(
        "--greedy",
        dest="do_sample",
        action="store_false",
        help="decode greedily, overriding the model's config",
    )
    add("--repetition-penalty", type=float, metavar="R")
    add("--tolerance", type=float, metavar="LOGITS", help="maximum logit gap of a greedy token; 0 by default")
    add("--requests", type=parse_count, metavar="N", help="queue length for continuous batching; 3 per slot")
    add("--slots", type=parse_count, metavar="N", help="concurrent requests; the prompt count, at least 4")
    add("--repeats", type=parse_count, metavar="N", help="timed runs of each backend; 5 by default")
    return parser


def _create_plan_parser() -> MagicArgumentParser:
    parser = _create_base_parser("--plan")
    add = parser.add_argument
    add("config", help="a model, a config, a dict, or the path of a config.json or its directory")
    add("--length", type=parse_count, metavar="N", help="tokens per sequence, including new tokens")
    add("--sequences", type=parse_count, metavar="N", help="find the maximum length for this batch size")
    add(
        "--memory",
        type=parse_memory_size,
        metavar="SIZE",
        help="such as 24GiB; the free GPU memory by default",
    )
    add("--device", help="such as cuda:1 or cpu")
    add("--dtype", help="such as bf16; the config's by default")
    add("--cache", choices=["dynamic", "static"])
    add("--attention", choices=["sdpa", "eager"])
    add("--padded", action="store_true", help="the prompts differ in length")
    return parser


_PARSERS = {"--generate": _create_generate_parser(), "--plan": _create_plan_parser()}
# Also matches quoted strings, so that a flag inside a prompt is not taken for the mode.
_MODE_PATTERN = re.compile(r""""[^"]*"|'[^']*'|(?<!\S)(--generate|--plan)(?!\S)""")


def run_generation_magic(shell: Any, line: str) -> object:
    """Run `%infer --generate` or `%infer --plan`. If `line` has both flags, `--plan` applies."""
    __tracebackhide__ = True
    mode = "--plan" if "--plan" in _MODE_PATTERN.findall(line) else "--generate"
    line = _MODE_PATTERN.sub(lambda match: "" if match[1] else match[0], line)
    parser = _PARSERS[mode]
    if line.strip() in ("-h", "--help"):
        print(parser.format_help().partition("\n\n")[2])  # skip the "::" that IPython prepends
        return None
    options = vars(parse_arguments(SimpleNamespace(parser=parser), line))
    try:
        with convert_usage_errors():
            return _run_planner(shell, options) if mode == "--plan" else _run_comparison(shell, options)
    except UsageError as error:
        message = re.sub(r"\b(tokenizer|memory)=", r"--\1", str(error))
        if (name := message.partition(" is ")[0]) in options:
            message = message.replace(name, _format_flag(name) or name, 1)
        raise UsageError(message) from None


def _format_flag(name: str) -> str:
    """Return the option for the Python parameter `name`, or "" for a positional argument."""
    return "" if name in ("model", "prompts") else f"--{name.replace('_', '-')}"


def _run_comparison(shell: Any, options: dict[str, Any]) -> object:
    __tracebackhide__ = True
    if "text" in options and "prompts" in options:
        raise UsageError("Pass the prompts either after the model or with --text, not both.")
    if "text" not in options and "prompts" not in options:
        raise UsageError('Pass token ids after the model, or --text "Once upon" --tokenizer tokenizer.')
    for name in ("model", "prompts", "tokenizer", "draft", "generation_config"):
        if name in options:
            options[name] = evaluate_expression(shell, options[name], _format_flag(name))
    if "text" in options:
        options["prompts"] = options.pop("text")
    return wc.inference.compare_generation(**options)


def _run_planner(shell: Any, options: dict[str, Any]) -> object:
    argument = options.pop("config")
    is_path = argument not in shell.user_ns and (
        re.search(r"[/\\]|\.json$", argument) or Path(argument).is_dir()
    )
    config = argument if is_path and not argument.endswith(")") else evaluate_expression(shell, argument)
    return wc.inference.plan_generation(config, **options)
