"""Finds the module-scope declarations in WGSL source, and substitutes the values of its constants.

wgpu has no reflection API. It validates the source, so this module needs to understand only valid code, and
must merely not fail on anything else.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import isfinite
from numbers import Integral, Real

import numpy as np

_COMMENT_DELIMITER = re.compile(r"//|/\*|\*/|\n")
_TOKEN = re.compile(r"[.@]?\s*\w+|[{};]")
_ATTRIBUTE_NAME = re.compile(r"\s*@\s*(\w+)\s*")
_HEADER = re.compile(r"\s*(var|const|override|alias|struct|fn)\b\s*(?:<([^>]*)>)?\s*(\w+)")
_TYPE_NAME = re.compile(r"[fiu](?:16|32|64)|bool|(?:vec\d|mat\dx\d)(?:[fhiu]|<.*>)|(?:array|atomic)<.*>")
_TYPE_ANNOTATION = re.compile(r"\s*:[^=;]*")


@dataclass(frozen=True)
class WgslDeclaration:
    """One module-scope declaration.

    Attributes:
        keyword: "var", "const", "override", "alias", "struct" or "fn".
        attributes: The arguments of each attribute, by its name.
        template: The address space and access mode of a `var`.
        text: What follows the name, without a final semicolon.
        start: The offset in the source of its first character.
        end: The offset after its last character.
    """

    keyword: str
    name: str
    attributes: dict[str, list[str]]
    template: list[str]
    text: str
    start: int
    end: int

    @property
    def type_annotation(self) -> str:
        """The declared type of a variable or constant, or "" if it is inferred."""
        match = _TYPE_ANNOTATION.match(self.text)
        return match[0].strip()[1:].strip() if match else ""


def blank_comments(source: str) -> str:
    """Replace comments with spaces, keeping every offset and line number. Block comments nest."""
    pieces, start, depth, in_line_comment = [], 0, 0, False
    for match in _COMMENT_DELIMITER.finditer(source + "\n"):
        was_comment = in_line_comment or depth > 0
        if in_line_comment:
            in_line_comment = match[0] != "\n"
        elif depth:
            depth += {"/*": 1, "*/": -1}.get(match[0], 0)
        else:
            in_line_comment = match[0] == "//"
            depth = int(match[0] == "/*")
        if was_comment != (in_line_comment or depth > 0):
            end = match.end() if was_comment else match.start()
            pieces.append(re.sub(r"[^\n]", " ", source[start:end]) if was_comment else source[start:end])
            start = end
    return "".join(pieces) + source[start:]


def is_wgsl(source: str) -> bool:
    """Return whether `source` has a WGSL compute entry point, which no CUDA source has."""
    return bool(re.search(r'@\s*compute\b[^@;{}"]*(?:@[^@;{}"]*){0,4}\bfn\s', blank_comments(source)))


def split_list(text: str) -> list[str]:
    """Split `text` at the commas outside parentheses and template brackets."""
    items, start, parenthesis_depth, template_depth = [], 0, 0, 0
    for match in re.finditer(r"<<|[(),<>]", text):
        parenthesis_depth += {"(": 1, ")": -1}.get(match[0], 0)
        if not parenthesis_depth:
            template_depth = max(0, template_depth + {"<": 1, ">": -1}.get(match[0], 0))
            if match[0] == "," and not template_depth:
                items.append(text[start : match.start()])
                start = match.end()
    return [item.strip() for item in (*items, text[start:]) if item.strip()]


def split_attributes(text: str) -> tuple[dict[str, list[str]], str]:
    """Return the arguments of each attribute at the start of `text`, and the remaining text."""
    attributes, position = dict[str, list[str]](), 0
    while match := _ATTRIBUTE_NAME.match(text, position):
        position = match.end()
        if text.startswith("(", position):
            position = _find_closing_parenthesis(text, position) + 1
        attributes[match[1]] = split_list(text[match.end() + 1 : position - 1])
    return attributes, text[position:]


def _find_closing_parenthesis(text: str, start: int) -> int:
    depth = 0
    for index in range(start, len(text)):
        depth += {"(": 1, ")": -1}.get(text[index], 0)
        if not depth:
            return index
    return len(text)


def _find_declaration_spans(code: str) -> Iterator[tuple[int, int]]:
    start = depth = 0
    for match in re.finditer(r"[{};]", code):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if not depth:
            yield match.end() - len(code[start : match.end()].lstrip()), match.end()
            start = match.end()


def parse_declarations(source: str) -> dict[str, WgslDeclaration]:
    """Return the module-scope declarations by name, in source order."""
    code, declarations = blank_comments(source), {}
    for start, end in _find_declaration_spans(code):
        attributes, text = split_attributes(code[start:end].removesuffix(";"))
        if header := _HEADER.match(text):
            template = split_list(header[2] or "")
            text = text[header.end() :]
            declarations[header[3]] = WgslDeclaration(
                header[1], header[3], attributes, template, text, start, end
            )
    return declarations


def _find_free_names(function: WgslDeclaration) -> Iterator[str]:
    """Yield the identifiers in a function's body that are not its parameters or local variables."""
    signature, _, body = function.text.partition("{")
    scopes = [set(re.findall(r"(\w+)\s*:", signature))]
    loop_depths: list[int] = []  # the scope count in each enclosing `for` header
    previous = pending_name = ""
    for token in map(str.strip, _TOKEN.findall(re.sub(r"\bvar\s*<[^>]*>", "var ", body.removesuffix("}")))):
        if previous in ("let", "var", "const"):
            pending_name = token  # it is in scope only after its initializer
        elif token == ";":
            scopes[-1].add(pending_name)
            pending_name = ""
        elif token in ("{", "for"):
            scopes.append(set())
            loop_depths += [len(scopes)] * (token == "for")
        elif token == "}":
            scopes.pop()
            if loop_depths[-1:] == [len(scopes)]:
                scopes.pop()
                loop_depths.pop()
        elif not any(token in scope for scope in scopes):
            yield token
        previous = token


def find_used_names(entry_point: str, declarations: Mapping[str, WgslDeclaration]) -> set[str]:
    """Return the module-scope names that a function uses, directly or through those that it calls."""
    used, pending = {entry_point}, [entry_point]
    while pending:
        found = set(_find_free_names(declarations[pending.pop()])) & declarations.keys() - used
        used |= found
        pending += [name for name in found if declarations[name].keyword == "fn"]
    return used


def _format_value(name: str, value: object) -> str:
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, Integral):
        return str(int(value))
    if isinstance(value, Real) and isfinite(value):
        return repr(float(value))
    if isinstance(value, str) and not re.search(r"[\n\r;]", value):
        return value.strip()
    raise ValueError(f"{name} must be a finite number, a bool, or a WGSL type or expression, got {value!r}.")


def apply_defines(source: str, defines: Mapping[str, object]) -> str:
    """Give the constants and type aliases in `defines` their values, keeping every line number.

    A name that the source does not declare is appended. Each `override` becomes a `const`, because wgpu
    does not check a workgroup size that depends on one against the adapter's limits.

    Raises:
        ValueError: A name or value is invalid, or an `override` has no value.
    """
    declarations = parse_declarations(source)
    values = {name: _format_value(name, value) for name, value in defines.items()}
    for name, value in values.items():
        if not name.isidentifier():
            raise ValueError(f"The names in defines must be identifiers, got {name!r}.")
        if name not in declarations:
            is_type = _TYPE_NAME.fullmatch(value) or getattr(declarations.get(value), "keyword", "") in (
                "struct",
                "alias",
            )
            source += f"\n{'alias' if is_type else 'const'} {name} = {value};"
    for declaration in sorted(declarations.values(), key=lambda each: -each.start):
        if declaration.name in values or declaration.keyword == "override":
            text = _format_constant(declaration, values.get(declaration.name))
            missing_lines = source.count("\n", declaration.start, declaration.end) - text.count("\n")
            source = source[: declaration.start] + text + "\n" * missing_lines + source[declaration.end :]
    return source


def _format_constant(declaration: WgslDeclaration, value: str | None) -> str:
    """Return the declaration as a `const` or `alias` that has `value`, or else its own initializer."""
    name = declaration.name
    if declaration.keyword not in ("const", "override", "alias"):
        raise ValueError(
            f"{name} is a {declaration.keyword}, but only a const, override or alias can be set."
        )
    initializer = declaration.text.partition("=")[2].strip()
    if not (value := value or initializer):
        raise ValueError(f"The override {name} has no default. Set it with -D {name}=VALUE, or defines.")
    # Without an annotation, the suffix of the original literal determines the type.
    suffix = re.fullmatch(r"[\d.e+-]+([uifh])", initializer)
    type_name = declaration.type_annotation or (suffix and {"h": "f16"}.get(suffix[1], f"{suffix[1]}32"))
    keyword = "alias" if declaration.keyword == "alias" else "const"
    return f"{keyword} {name}{f': {type_name}' if type_name else ''} = {value};"
