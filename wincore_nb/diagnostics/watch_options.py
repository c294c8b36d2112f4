"""The one definition of the watch options, for `wc.watch`, `%%watch`, `%%ddp` and `wincore-nb run`.

`%load_ext` and `wincore-nb --help` import this module, so it must load no third-party package.
"""

from __future__ import annotations

import difflib
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, get_args

from wincore_nb.diagnostics.user_config import convert_config, parse_config_argument

if TYPE_CHECKING:
    from torch import nn

OnNan = Literal["continue", "skip", "stop"]


def _create_flag_field(default: object, **argparse_settings: object) -> Any:
    """Create a dataclass field that is also a command-line flag, with keywords for `add_argument`."""
    return field(default=default, metadata=argparse_settings)


@dataclass(frozen=True)
class WatchOptions:
    """The validated options of one watch. `wc.watch` has a parameter for each field, and documents it.

    Raises:
        TypeError: `model`, `name`, `config` or `ignore` has the wrong type.
        ValueError: `on_nan`, `steps`, `every`, `config` or `ignore` is invalid.
    """

    model: nn.Module | None = None
    name: str | None = _create_flag_field(None, help="name of the run")
    guard: bool = _create_flag_field(
        False, action="store_true", help="find the operator, line, layer and sample where a NaN originates"
    )
    on_nan: OnNan = _create_flag_field(  # noqa: RUF009 (it returns a dataclass field)
        "continue", choices=get_args(OnNan), help="action for a step with a NaN or infinite loss or gradient"
    )
    steps: int | None = _create_flag_field(None, type=int, metavar="N", help="total step count, for the ETA")
    every: int | None = _create_flag_field(
        None,
        type=int,
        metavar="N",
        help="sample gradient norms and GPU phase times every N steps, regardless of overhead",
    )
    max_temp: float | None = _create_flag_field(
        None, type=float, metavar="CELSIUS", help="pause training when the GPU reaches this temperature"
    )
    quiet: bool = False
    config: Any = _create_flag_field(  # noqa: RUF009
        None,
        action="append",
        help="hyperparameters to store: KEY=VALUE, a .json or .toml file, or in a notebook a variable",
    )
    ignore: str | Iterable[str] | None = _create_flag_field(
        None, action="append", metavar="CODE", help="do not report this issue code; repeat it, or use commas"
    )

    def __post_init__(self) -> None:
        torch = sys.modules.get("torch")
        if self.model is not None and not (torch and isinstance(self.model, torch.nn.Module)):
            raise TypeError(
                f"model must be a torch.nn.Module, got {type(self.model).__name__}. Use name= for a name."
            )
        if self.name is not None and not isinstance(self.name, str):
            raise TypeError(f"name must be a str, got {type(self.name).__name__}.")
        if self.on_nan not in get_args(OnNan):
            raise ValueError(f"on_nan must be one of {get_args(OnNan)}, got {self.on_nan!r}.")
        for option_name, count in (("steps", self.steps), ("every", self.every)):
            if count is not None and not (isinstance(count, int) and count > 0):
                raise ValueError(f"{option_name} must be a positive integer, got {count!r}.")
        if self.config is not None:
            object.__setattr__(self, "config", convert_config(self.config))
        if self.ignore is not None:
            object.__setattr__(self, "ignore", parse_issue_codes(self.ignore))


def parse_issue_codes(ignore: str | Iterable[str], extra_codes: Iterable[str] = ()) -> list[str]:
    """Return the distinct codes in the `ignore` option, each of whose strings may have several with commas.

    Raises:
        TypeError: `ignore` is not a str or an iterable of str.
        ValueError: One of the codes belongs to no rule, and is not in `extra_codes`.
    """
    from wincore_nb.diagnostics.rules.registry import RULES
    from wincore_nb.diagnostics.rules.rule import index_issue_types

    items = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    if not all(isinstance(item, str) for item in items):
        raise TypeError(f"ignore must be an issue code or a list of issue codes, got {ignore!r}.")
    codes = sorted({*",".join(items).replace(",", " ").split()})
    known_codes = [*index_issue_types(RULES), *extra_codes]
    for code in codes:
        if code not in known_codes:
            matches = difflib.get_close_matches(code, known_codes, 1)
            hint = f"Did you mean {matches[0]!r}?" if matches else "run.checks lists the codes."
            raise ValueError(f"ignore must contain issue codes, got {code!r}. {hint}")
    return codes


# Option name -> the flag and the keywords to pass to argparse's `add_argument`.
WATCH_FLAGS: dict[str, tuple[str, dict[str, Any]]] = {
    option.name: (f"--{option.name.replace('_', '-')}", {"default": option.default, **option.metadata})
    for option in fields(WatchOptions)
    if option.metadata
}


def get_watch_arguments(
    parsed_arguments: object, evaluate: Callable[[str], object] | None = None
) -> dict[str, Any]:
    """Return the keyword arguments for `wc.watch` from an argparse namespace that has `WATCH_FLAGS`.

    In a notebook, `evaluate` gives the value of a Python expression that is passed to `--config`.
    """
    arguments = {name: value for name, value in vars(parsed_arguments).items() if name in WATCH_FLAGS}
    if texts := arguments.get("config"):
        arguments["config"] = {
            key: value for text in texts for key, value in parse_config_argument(text, evaluate).items()
        }
    return arguments
