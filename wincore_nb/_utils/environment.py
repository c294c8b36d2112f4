"""Sets environment variables so that they can be restored."""

from __future__ import annotations

import os
from collections.abc import Mapping


def replace_environment_variables(values: Mapping[str, str | None]) -> dict[str, str | None]:
    """Set each variable, or remove it if its value is None, and return the previous values in that form."""
    previous_values = {name: os.environ.get(name) for name in values}
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    return previous_values
