"""A long file is decompressed on other threads, with the same result as a short one."""

import io
import zlib

import numpy as np
import pytest

import wincore_nb as wc
from tests.training import create_finished_run, create_step_rows
from wincore_nb.record import format as run_format
from wincore_nb.record import reader
from wincore_nb.record.step_index import create_step_index


def decode_blocks(content):
    decoder = run_format.BlockDecoder()
    blocks = decoder.read_blocks(io.BytesIO(content), len(content))
    return [(offset, rows["loss"].tolist()) for offset, (rows,) in blocks], decoder.unread_bytes


@pytest.mark.parametrize("seed", range(6))
def test_threads_stop_at_same_damaged_block(seed, monkeypatch):
    generator, encoder = np.random.default_rng(seed), run_format.BlockEncoder()
    blocks = [encoder.encode_block([create_step_rows(0, 20, loss=generator.random(20))]) for _ in range(60)]
    content, intact_count = bytearray(b"".join(blocks)), int(generator.integers(60)) if seed else 60
    intact_bytes = sum(map(len, blocks[:intact_count]))
    if seed:
        content[intact_bytes + generator.integers(len(blocks[intact_count]))] ^= 0xFF
    expected = decode_blocks(content)
    assert (len(expected[0]), expected[1]) == (intact_count, len(content) - intact_bytes)
    for name, value in {
        "_MIN_THREADED_BYTES": 0,
        "_BATCH_BYTES": 2000,
        "_MAX_BATCH_BODY_BYTES": 6000,
    }.items():
        monkeypatch.setattr(run_format, name, value)
    assert decode_blocks(content) == expected


@pytest.mark.parametrize("min_threaded_bytes", [0, 2**30])
def test_highly_compressed_block_is_read_up_to_size_limit(min_threaded_bytes, monkeypatch):
    monkeypatch.setattr(run_format, "_MIN_THREADED_BYTES", min_threaded_bytes)
    block = run_format.BlockEncoder().encode_block([create_step_rows(0, 5000, step=0, time=0, loss=2)])
    body_bytes = len(zlib.decompress(block[8:-4]))
    assert body_bytes > run_format._HIGH_COMPRESSION_RATIO * len(block)
    monkeypatch.setattr(run_format, "MAX_BLOCK_BYTES", body_bytes)
    assert decode_blocks(block) == ([(0, [2] * 5000)], 0)
    monkeypatch.setattr(run_format, "MAX_BLOCK_BYTES", body_bytes - 1)
    assert decode_blocks(block) == ([], len(block))


def test_run_that_is_decoded_on_another_thread_is_whole_and_zoomable(monkeypatch):
    losses = np.linspace(2, 1, 3000)
    run = create_finished_run(create_step_rows(i, 100, loss=losses[i : i + 100]) for i in range(0, 3000, 100))
    monkeypatch.setattr(reader, "_MIN_THREADED_BYTES", 0)
    monkeypatch.setattr(reader, "_BATCH_BYTES", 0)
    opened, table_id = wc.load_run(run.path), ("steps", "SGD")
    assert (opened.state, opened.status().steps) == ("finished", 3000)
    for index in (opened.step_index, create_step_index(run.path, list)):
        assert index.read_range([table_id], 5, 6, 9)[table_id].mean("loss").tolist() == losses[4:8].tolist()
