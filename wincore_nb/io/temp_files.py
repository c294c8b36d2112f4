"""Temporary files that the next writer in the directory removes if their own writer is killed.

Each has an empty claim file beside it, which its writer keeps locked. The OS releases the locks of a
dead process, so cleanup needs no clock or process ID, and is correct across containers that share a
directory.
"""

from __future__ import annotations

import os
import re
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from wincore_nb.io.permissions import read_windows_acl

if sys.platform != "win32":
    import fcntl

_PREFIX = ".wincore-"
_CLAIM_PATTERN = re.compile(re.escape(_PREFIX) + r"[0-9a-f]{12}\.claim")
_MAX_NAME_CHARACTERS = 40  # preserves the suffixes, and keeps the name within 255 bytes
_LARGE_DIRECTORY_FILE_COUNT = 1000
_LARGE_DIRECTORY_CLEANUP_INTERVAL_S = 60.0
_next_cleanup_s: dict[Path, float] = {}


class ClaimedTempFile:
    """A context manager that reserves `path`, a temporary name in `directory` that ends like `name`.

    If the block raises, the file or directory at `path` is removed, unless `keep_file` was called.
    """

    def __init__(self, directory: Path, name: str) -> None:
        self.token = secrets.token_hex(6)
        self._claim_path = directory / f"{_PREFIX}{self.token}.claim"
        # torch.save refuses a name whose only dot is its first character.
        self.path = directory / f"{self._claim_path.stem}-{name[-_MAX_NAME_CHARACTERS:]}"
        if not self.path.suffix:
            self.path = self.path.with_name(f"{self.path.name}.tmp")

    def __enter__(self) -> ClaimedTempFile:
        while True:
            self._claim_descriptor = os.open(self._claim_path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o666)
            if sys.platform != "win32":
                with suppress(OSError):  # without lock support, cleanup cannot lock it either
                    fcntl.flock(self._claim_descriptor, fcntl.LOCK_EX)
            if self._claim_path.exists():
                self.default_mode = os.fstat(self._claim_descriptor).st_mode
                self.default_acl = read_windows_acl(self._claim_path)
                return self
            os.close(self._claim_descriptor)  # another writer removed it before it was locked

    def keep_file(self) -> None:
        """Exempt the file from cleanup. A non-empty claim file records that, even if this process dies."""
        os.ftruncate(self._claim_descriptor, 1)

    def __exit__(self, error_type: object, *_: object) -> None:
        with suppress(OSError):  # the claim file then remains for a later cleanup
            try:
                if error_type is not None:
                    _remove_claimed_files(self._claim_path)
            finally:
                os.close(self._claim_descriptor)
            self._claim_path.unlink()


def _remove_claimed_files(claim_path: Path) -> None:
    if claim_path.stat().st_size:
        return
    prefix = f"{claim_path.stem}-"
    for path in (
        claim_path.with_name(name) for name in os.listdir(claim_path.parent) if name.startswith(prefix)
    ):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


@contextmanager
def _lock_abandoned_claim(claim_path: Path) -> Iterator[None]:
    """Lock a claim file, or raise `OSError` if its writer is still running."""
    if sys.platform == "win32":
        os.rename(claim_path, claim_path)  # fails on Windows while the file is open
        yield
    else:
        with claim_path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield


def remove_abandoned_files(directory: Path) -> None:
    """Remove the temporary files in `directory` whose writers have died."""
    if time.monotonic() < _next_cleanup_s.get(directory, 0.0):
        return
    with suppress(OSError):  # a directory may be writable but not readable
        names = os.listdir(directory)
        if len(names) > _LARGE_DIRECTORY_FILE_COUNT:  # avoids quadratic time when filling a directory
            _next_cleanup_s[directory] = time.monotonic() + _LARGE_DIRECTORY_CLEANUP_INTERVAL_S
        for claim_path in (directory / name for name in names if _CLAIM_PATTERN.fullmatch(name)):
            with suppress(OSError), _lock_abandoned_claim(claim_path):
                _remove_claimed_files(claim_path)
                claim_path.unlink()
