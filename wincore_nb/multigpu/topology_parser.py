"""Parses the output of `nvidia-smi topo -m`, including copies that a chat, log or web page reformatted."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from itertools import combinations, takewhile
from pathlib import Path
from typing import NamedTuple

from wincore_nb._utils.encoding import read_text
from wincore_nb.multigpu.link_plan import plan_for_topology
from wincore_nb.multigpu.topology import PCIE_LABELS, GpuNode, Link, TopologyReport
from wincore_nb.results.formatting import sanitize_text

_MAX_INPUT_BYTES = 2**20
_MAX_GPUS = 256
# ANSI color codes, also where the escape character was lost or replaced by a printable form.
_COLOR_PATTERN = re.compile(r"(?:\x1b|\^\[|\\e|\\033|\\x1b|\\u001b|[␛←\ufffd])?\[[0-9;]{1,8}m")
_TOKEN_PATTERN = re.compile(r"\d[\d-]*(?:,\d[\d-]*)+|[\w./#:-]+")
_GPU_PATTERN = re.compile(r"GPU(\d{1,4})", re.I)
_LINK_CODE_PATTERN = re.compile(rf"X|NV\d{{1,3}}|{'|'.join(PCIE_LABELS)}", re.I)
_AFFINITY_PATTERN = re.compile(r"\d[\d,-]*")
_P2P_CODES = {"OK", "CNS", "GNS", "TNS", "NS", "U", "DR"}
_AFFINITY_HEADER_TOKENS = {"CPU", "NUMA", "GPU"}  # the first words of the columns after the devices
_REMEDY = "Provide the complete output of `nvidia-smi topo -m`."


class _MatrixRow(NamedTuple):
    """One GPU's link code for each device column, and the tokens of its remaining columns."""

    codes: list[str]
    affinities: list[str]


def _tokenize_line(line: str) -> list[str]:
    """Return the tokens from the first GPU name onwards, which drops a log prefix or quotation mark."""
    line = re.sub(r"\b(GPU|NIC) (?=\d)", r"\1", _COLOR_PATTERN.sub("", line), flags=re.I)
    tokens = _TOKEN_PATTERN.findall(line)
    return tokens[next((i for i, token in enumerate(tokens) if _GPU_PATTERN.fullmatch(token)), len(tokens)) :]


def _is_header(tokens: list[str]) -> bool:
    rest = [token.upper() for token in tokens[1:]]
    return bool(rest) and "X" not in rest and (bool(_GPU_PATTERN.fullmatch(rest[0])) or "AFFINITY" in rest)


def _is_row(tokens: list[str]) -> bool:
    if len(tokens) < 2 or _is_header(tokens):
        return False
    return bool({"X", "x"} & {*tokens} or _LINK_CODE_PATTERN.fullmatch(tokens[1]))


def _identify_other_text(text: str) -> str:
    """Return a clause that identifies `text`, which is not a link matrix."""
    if re.search(r"^GPU\d+\s+X\b", text, re.M):
        return "its header line, which names the columns, is missing"
    if error := re.search(
        r"^.{0,80}(ERROR|not found|not recognized|has failed|Failed to).{0,120}", text, re.M
    ):
        return f"it is an error message, {sanitize_text(error[0].strip())!r}"
    if "NVIDIA-SMI" in text and "Driver Version" in text:
        return "it is the table of plain `nvidia-smi`"
    if re.search(r"Link \d+:", text):
        return "it is the output of `nvidia-smi nvlink`"
    if re.search(r"Weight between two GPUs|Link Type between two GPUs", text):
        return "it is the output of `rocm-smi`"
    first_line = sanitize_text(next((line.strip() for line in text.splitlines() if line.strip()), ""), 100)
    return f"it begins with {first_line!r}" if first_line else "it is empty"


def _parse_row(name: str, tokens: list[str], devices: list[str]) -> _MatrixRow:
    codes = [token.upper() for token in takewhile(_LINK_CODE_PATTERN.fullmatch, tokens)]
    rest = tokens[len(codes) :]
    if len(codes) < len(devices) and rest and not _AFFINITY_PATTERN.fullmatch(rest[0]):
        if rest[0].upper() in _P2P_CODES:
            raise ValueError(f"The input is the peer-to-peer table of `nvidia-smi topo -p2p`. {_REMEDY}")
        raise ValueError(
            f"The row of {name} has {sanitize_text(rest[0], 20)!r}, which is not a link code. {_REMEDY}"
        )
    if len(codes) != len(devices):
        raise ValueError(
            f"The matrix is truncated or line-wrapped: the row of {name} has {len(codes)} links for "
            f"{len(devices)} columns. {_REMEDY}"
        )
    if [device for device, code in zip(devices, codes, strict=True) if code == "X"] != [name]:
        raise ValueError(f"The row of {name} must have exactly one X, in the column {name}. {_REMEDY}")
    return _MatrixRow(codes, rest)


def _parse_header(tokens: list[str]) -> list[str]:
    """Return the names of the GPUs and network adapters, which precede the affinity columns."""
    names = takewhile(lambda token: token.upper() not in _AFFINITY_HEADER_TOKENS, tokens)
    return [name.upper() if _GPU_PATTERN.fullmatch(name) else name for name in names]


def _list_links(gpus: list[str], rows: dict[str, _MatrixRow], column_indices: dict[str, int]) -> list[Link]:
    """Return the link between each pair of `gpus`, or raise `ValueError` if its two entries differ."""
    links = []
    for a, b in combinations(gpus, 2):
        code, reverse_code = rows[a].codes[column_indices[b]], rows[b].codes[column_indices[a]]
        if code != reverse_code:
            raise ValueError(
                f"The matrix is not symmetric: {a} to {b} is {code}, but the reverse is {reverse_code}. "
                f"{_REMEDY}"
            )
        links.append(Link(int(a[3:]), int(b[3:]), code))
    return links


def parse_topology(text: str) -> TopologyReport:
    """Parse the output of `nvidia-smi topo -m`.

    Args:
        text: The output, up to 1 MiB and 256 GPUs. Surrounding text and changed separators are accepted.

    Returns:
        The topology.

    Raises:
        ValueError: `text` is truncated, inconsistent, too large, or the output of another command.
    """
    if len(text) > _MAX_INPUT_BYTES:
        raise ValueError(
            f"The input has {len(text):,} characters, and the limit is {_MAX_INPUT_BYTES:,}. {_REMEDY}"
        )
    lines = [_tokenize_line(line) for line in text.splitlines()]
    header_index = next((index for index, tokens in enumerate(lines) if _is_header(tokens)), None)
    if header_index is None or "between two GPUs" in text:
        raise ValueError(f"The input is not a GPU link matrix: {_identify_other_text(text)}. {_REMEDY}")
    devices = _parse_header(lines[header_index])
    gpus = [device for device in devices if _GPU_PATTERN.fullmatch(device)]
    if len(gpus) > _MAX_GPUS or len({int(gpu[3:]) for gpu in gpus}) < len(gpus):
        raise ValueError(f"The header must name each GPU once, and at most {_MAX_GPUS} GPUs. {_REMEDY}")
    rows: dict[str, _MatrixRow] = {}
    for tokens in filter(_is_row, lines[header_index + 1 :]):
        name = tokens[0].upper()
        if rows.setdefault(name, row := _parse_row(name, tokens[1:], devices)) != row:
            raise ValueError(f"The input has several matrices, which differ at {name}. Provide only one.")
    if missing := [gpu for gpu in gpus if gpu not in rows]:
        raise ValueError(
            f"The matrix is truncated: its header names {missing[0]}, which has no row. {_REMEDY}"
        )
    column_indices = {device: index for index, device in enumerate(devices)}
    nic_names = dict(re.findall(r"\b(NIC\d+):[^\S\n]+([\w.-]+)", text))  # from the legend
    nodes = []
    for gpu in gpus:
        codes, affinities = rows[gpu]
        nics = {nic_names.get(nic, nic): codes[i] for nic, i in column_indices.items() if nic not in rows}
        cpus, numa = (
            token if _AFFINITY_PATTERN.fullmatch(token) else None for token in [*affinities, "", ""][:2]
        )
        nodes.append(GpuNode(int(gpu[3:]), cpus, numa, nics))
    links = _list_links(gpus, rows, column_indices)
    topology = TopologyReport(nodes, links, True, "Read from the output of nvidia-smi topo -m.")
    return replace(topology, plan=plan_for_topology(topology))


def load_topology(path: str | os.PathLike[str]) -> TopologyReport:
    """Read a file that contains the output of `nvidia-smi topo -m`.

    Args:
        path: The file. UTF-16, which PowerShell writes, is accepted.

    Returns:
        The topology.

    Raises:
        OSError: The file cannot be read.
        ValueError: The file is not text, or `parse_topology` rejects it.
    """
    file = Path(path).expanduser()
    try:
        if file.stat().st_size > _MAX_INPUT_BYTES:
            raise ValueError(f"The file exceeds the limit of {_MAX_INPUT_BYTES // 2**20} MiB. {_REMEDY}")
        if (text := read_text(file)) is None:
            raise ValueError(f"The file is not text. {_REMEDY}")
        return parse_topology(text)
    except ValueError as error:
        raise ValueError(f"{file}: {error}") from None
