"""Ranks write pieces of tensors, and safetensors' own reader finds the tensors whole."""

import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from nemo_rl.checkpoint import file_layout, pieces, writer
from nemo_rl.checkpoint.file_layout import into_own_file, into_whole_tensors
from nemo_rl.checkpoint.pieces import Block, Box, Piece, pieces_in_span, share
from nemo_rl.checkpoint.receipts import require_whole
from nemo_rl.checkpoint.shards import open_saved
from nemo_rl.checkpoint.writer import CheckpointWriter
from nemo_rl.errors import ComponentError, InputError

RANKS = 4
TENSORS = {
    "odd": torch.randn(3, 5).bfloat16(),
    "matrix": torch.randn(7, 6),
    "stack": torch.randn(2, 3, 4),
    "vector": torch.arange(2),
    "scalar": torch.tensor(0.5),
}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(pieces, "CHUNK_ELEMENTS", 8)
    monkeypatch.setattr(writer, "CHUNK_ELEMENTS", 8)


def pieces_of_rank(rank):
    """Pairs of ranks split the columns, and each pair then splits what it has at any number."""
    for name, tensor in TENSORS.items():
        whole = Piece.whole(name, tensor)
        box = Box(name, whole.box.shape, whole.box.rows, share(len(whole.box.columns), rank % 2, 2))
        yield from pieces_in_span(whole.at(box).contiguous(), [Block(box, 0)], share(box.size, rank // 2, 2))


def write(writes, in_background=False):
    rank = CheckpointWriter(in_background)
    rank.begin(writes)
    return rank.written.result()


def write_model(folder, rank, in_background=False):
    return write(into_whole_tensors(folder / "model", TENSORS, pieces_of_rank(rank), rank == 0), in_background)


@given(st.integers(1, 6), st.integers(1, 6), st.integers(0, 36), st.integers(0, 36))
def test_a_span_has_the_numbers_of_its_boxes(rows, columns, start, stop):
    whole = torch.arange(100).view(10, 10)
    held = whole[2 : 2 + rows, 3 : 3 + columns].flatten()
    block = Block(Box("x", (10, 10), range(2, 2 + rows), range(3, 3 + columns)), 0)
    boxes = [piece.box for piece in pieces_in_span(held, [block], range(start, stop))]
    assert [10 * row + column for box in boxes for row in box.rows for column in box.columns] == held[
        start:stop
    ].tolist()
    assert len(boxes) <= 3


@pytest.mark.parametrize("in_background", [False, True])
def test_ranks_fill_the_same_files_in_any_order(tmp_path, monkeypatch, in_background):
    monkeypatch.setattr(file_layout, "FILE_BYTES", 200)
    require_whole([receipt for rank in (2, 0, 3, 1) for receipt in write_model(tmp_path, rank, in_background)])
    file_of = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(file_of.values())) == 2
    found = {name: load_file(tmp_path / file)[name] for name, file in file_of.items()}
    torch.testing.assert_close(found, TENSORS, rtol=0, atol=0)
    torch.testing.assert_close(dict(open_saved(tmp_path / "model")), TENSORS, rtol=0, atol=0)


def test_files_that_a_rank_has_left_a_hole_in_are_not_whole(tmp_path):
    with pytest.raises(ComponentError, match=r"wrote \d+ of the \d+ bytes"):
        require_whole([receipt for rank in range(RANKS - 1) for receipt in write_model(tmp_path, rank)])


def test_a_node_that_writes_to_a_disk_of_its_own_is_noticed(tmp_path):
    elsewhere = write_model(tmp_path / "saved", RANKS - 1)
    shutil.rmtree(tmp_path / "saved")
    here = [receipt for rank in range(RANKS - 1) for receipt in write_model(tmp_path / "saved", rank)]
    with pytest.raises(ComponentError, match="a file system that all nodes share"):
        require_whole(here + elsewhere)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "lacks matrix"),
        (lambda path: path.write_bytes(path.read_bytes()[:-4]), "cannot be read"),
        (lambda path: shutil.copy(path.with_name("rank_0.safetensors"), path), "lacks matrix"),
    ],
    ids=["missing", "cut short", "a copy of another"],
)
def test_the_ranks_own_files_give_whole_tensors_unless_one_is_damaged(tmp_path, damage, message):
    for rank in range(RANKS):
        write(into_own_file(tmp_path, rank, pieces_of_rank(rank)))
    torch.testing.assert_close(dict(open_saved(tmp_path)), TENSORS, rtol=0, atol=0)
    damage(tmp_path / "rank_1.safetensors")
    with pytest.raises(InputError, match=message):
        open_saved(tmp_path)["matrix"]
