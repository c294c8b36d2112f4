"""Messages between a launcher and its child processes, stored as files in a private directory.

Unlike a pipe, a file never blocks the sender or the receiver, and it survives a crash of the sender.
"""

from __future__ import annotations

import os
import pickle
from pathlib import Path
from typing import Any


class FileChannel[Name: str]:
    """Sends and reads pickled messages.

    A message is identified by its name and, if it belongs to one child process, by that process's index.
    `Name` is the `Literal` of the names in the caller's protocol.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def get_path(self, name: Name, index: int | None = None) -> Path:
        return self.directory / (name if index is None else f"{index}.{name}")

    def get_log_path(self, index: int) -> Path:
        """Return the file that receives the stdout and stderr of child process `index`."""
        return self.directory / f"{index}.log"

    def has_message(self, name: Name, index: int | None = None) -> bool:
        return os.path.exists(self.get_path(name, index))

    def send_message(self, name: Name, index: int | None = None, content: Any = None) -> None:
        """Write a message atomically. Each message may be sent only once."""
        path = self.get_path(name, index)
        partial_path = path.with_name(f"{path.name}.part")
        partial_path.write_bytes(pickle.dumps(content))
        partial_path.replace(path)

    def read_message(self, name: Name, index: int | None = None) -> Any:
        return pickle.loads(self.get_path(name, index).read_bytes())

    def append_to_stream(self, name: Name, content: Any) -> None:
        """Append a message to the stream `name`, which has one sender."""
        with self.get_path(name).open("ab", buffering=0) as file:
            file.write(pickle.dumps(content).hex().encode() + b"\n")  # hex, so that only its end is a newline

    def read_stream(self, name: Name, start: int = 0) -> list[Any]:
        """Return the completely written messages of the stream `name`, from index `start`."""
        if not self.has_message(name):
            return []
        lines = self.get_path(name).read_text("ascii").split("\n")[start:-1]
        return [pickle.loads(bytes.fromhex(line)) for line in lines]
