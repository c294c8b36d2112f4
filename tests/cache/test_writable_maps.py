"""A file that is mapped for writing can change without a new timestamp."""

import subprocess
import sys

import numpy as np
import pytest

pytestmark = [pytest.mark.windows, pytest.mark.skipif(sys.platform == "darwin", reason="macOS has no /proc")]
WRITER = """
import mmap, sys
with open(sys.argv[1], "r+b") as file:
    content = mmap.mmap(file.fileno(), 0)
for line in sys.stdin:
    content[0] = int(line)
    print(flush=True)
"""


def test_file_is_recomputed_until_another_process_closes_its_map(cache, tmp_path):
    (path := tmp_path / "data.bin").write_bytes(b"\0")

    def load_sample():
        return cache.get_or_compute(0, lambda: path.read_bytes()[0])

    assert load_sample() == load_sample() == 0
    command, pipe = [sys.executable, "-c", WRITER, path], subprocess.PIPE
    with (
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as writer,
        pytest.warns(RuntimeWarning, match="open for writing"),
    ):
        for value in (1, 2, 3):
            print(value, file=writer.stdin, flush=True)
            writer.stdout.readline()
            assert load_sample() == value
    path.touch()  # Windows may update no timestamp at all
    assert load_sample() == load_sample() == 3 and cache.stats.hits == 2


def test_read_only_map_of_a_file_with_a_writer_is_recomputed(cache, tmp_path):
    writer = np.memmap(tmp_path / "data.bin", np.uint8, "w+", shape=2**24 + 1)
    reader = np.memmap(tmp_path / "data.bin", np.uint8, "r")
    with pytest.warns(RuntimeWarning, match="writable memory map"):
        for value in (1, 2, 3):
            writer[100] = value
            assert cache.get_or_compute(0, lambda: int(reader.max())) == value


def test_held_writable_map_whose_path_is_captured_is_cached(cache, tmp_path):
    path = tmp_path / "data.bin"
    rows = np.memmap(path, np.uint8, "w+", shape=4)
    for value in (1, 2, 2):
        rows[0] = value
        assert cache.get_or_compute(0, lambda: (path.name, int(rows[0]))) == ("data.bin", value)
    assert cache.stats.hits == 1
