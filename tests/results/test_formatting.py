"""Formatting of text that comes from the user."""

from hypothesis import given
from hypothesis import strategies as st

from wincore_nb.results.formatting import sanitize_text


def test_long_text_with_line_breaks_keeps_its_end():
    text = sanitize_text("Traceback:\n" + "  frame\n" * 100 + "ValueError: cause", 60)
    assert text.startswith("Traceback:\\n") and text.endswith("ValueError: cause")


@given(st.text(), st.integers(5, 40))
def test_sanitized_text_is_printable_and_bounded(text, max_length):
    sanitized = sanitize_text(text, max_length)
    assert sanitized.isprintable() and len(sanitized) <= max_length
