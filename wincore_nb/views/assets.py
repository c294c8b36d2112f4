"""Loads the scripts, style sheets and Jinja templates that are installed with this package."""

from __future__ import annotations

import re
from functools import cache
from importlib.resources import files
from typing import Any

import deflate
import jinja2
from markupsafe import Markup, escape

# The statement of plotly.js that evaluates and registers its trace types other than "scatter".
_REGISTRATION = re.compile(rb"\.register\(\[((?:[\w$]+\(\),){20,}[\w$]+\(\))\]\)")
_PARTIAL_REGISTRATION = b""".register(((names, modules) => {
  for (const load of [%b]) if (names.size && names.delete(load().name)) modules.push(load());
  return modules;
})(new Set(["bar", "heatmap"]), []))"""
_CODE_SPAN = re.compile(r"`([^`\n]+)`")


def _render_code_spans(text: object) -> Markup:
    """Escape `text`, and put each part between backticks in a `<code>` element."""
    return Markup(_CODE_SPAN.sub(r"<code>\1</code>", escape(text)))


@cache
def read_static_file(name: str) -> str:
    """Return the text of the file `name` in the `static` directory."""
    return files("wincore_nb.views").joinpath(f"static/{name}").read_text("utf-8")


@cache
def load_macros(template_name: str) -> Any:
    """Return a template's macros as the attributes of an object.

    Values are HTML-escaped, so user-supplied names cannot inject markup. An undefined name raises an
    error.
    """
    loader = jinja2.PackageLoader("wincore_nb.views")
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["code_spans"] = _render_code_spans
    return environment.get_template(template_name).module


def read_gzipped_plotly() -> bytes:
    """Return plotly.js from the installed plotly package, so that no page needs network access.

    It evaluates only the trace types that static/plots.js uses. The maps and 3D plots would take a second.
    """
    source = files("plotly").joinpath("package_data/plotly.min.js").read_bytes()
    source = _REGISTRATION.sub(
        lambda match: _PARTIAL_REGISTRATION % match[1].replace(b"()", b""), source, count=1
    )
    return bytes(deflate.gzip_compress(source, 1))


def read_dashboard_script() -> str:
    """Return the JavaScript that defines `startDashboards`, which loads plotly and draws dashboards."""
    return "".join(map(read_static_file, ("plots.js", "zoom.js", "dashboard.js")))
