"""What is packed into buckets comes out as it went in, although the next bucket is packed before one is read."""

import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch

from nemo_rl.checkpoint.pieces import Piece
from nemo_rl.errors import ComponentError
from nemo_rl.weights.buckets import BUCKET_ELEMENTS
from nemo_rl.weights.transport import Receiver, Sender

CPU = torch.device("cpu")


def source_of(tensors):
    return SimpleNamespace(
        engine_group=lambda name: None,
        engine_pieces=lambda names: (Piece.whole(name, tensors[name]) for name in names if name in tensors),
    )


@pytest.mark.parametrize("host", [None, "127.0.0.1"], ids=["shared buffer", "broadcast"])
def test_matrices_arrive_in_bfloat16_and_vectors_unrounded(monkeypatch, host):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setitem(BUCKET_ELEMENTS, "cpu", 100)
    rng = random.Random(0)
    shapes = {str(index): tuple(rng.choices(range(1, 8), k=rng.randrange(4))) for index in range(60)}
    sent = {name: torch.randn(shape) for name, shape in shapes.items()}
    sender = Sender(SimpleNamespace(weight_shapes=shapes), torch.bfloat16, CPU)
    received = {}
    overlapped = []

    def load(tensors):
        received.update({name: tensor.clone() for name, tensor in tensors})

    with ThreadPoolExecutor() as rank:
        joining = rank.submit(Receiver, sender.offer(1, host)[0], CPU)
        sender.accept()
        manifest = sender.stage(source_of(sent), first=True)
        while manifest:
            sending = rank.submit(sender.send, source_of(sent))
            if not host:
                sending.result()  # The latest that an engine can read.
            joining.result().receive(manifest, load)
            overlapped.append(sending.result() is not None)
            manifest = sending.result() if overlapped[-1] else sender.stage(source_of(sent), first=False)
    wanted = {name: tensor.bfloat16() if tensor.ndim > 1 else tensor for name, tensor in sent.items()}
    torch.testing.assert_close(received, wanted, rtol=0, atol=0)
    assert 0 < overlapped.count(False) < overlapped.count(True)  # Only a tensor above half the buffer is in the way.


def test_a_tensor_that_no_rank_holds_is_not_sent_as_junk():
    sender = Sender(SimpleNamespace(weight_shapes={"a": (2, 2), "b": (3,)}), torch.float32, CPU)
    with pytest.raises(ComponentError, match="do not make up a to b"):
        sender.stage(source_of({"a": torch.ones(2, 2)}), first=True)
