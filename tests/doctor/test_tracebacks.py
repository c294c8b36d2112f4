"""The doctor detects a traceback whose color codes are printed as text."""

import pytest
from IPython.utils.PyColorize import Theme

from wincore_nb.doctor.jupyter import has_garbled_tracebacks


@pytest.mark.parametrize(("escape_text", "expected"), [("\x1b", False), ("^[", True)])
def test_garbled_tracebacks_are_detected(monkeypatch, escape_text, expected):
    def format_tokens(self, tokens):
        """Treat an escape character in a token as Pygments 2 or Pygments 3 does."""
        return "".join(text for _, text in tokens).replace("\x1b", escape_text)

    monkeypatch.setattr(Theme, "format", format_tokens)
    assert has_garbled_tracebacks() is expected
