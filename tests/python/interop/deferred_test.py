"""Deferred tensors against the plain ones that they stand for."""

import copy
import pickle

import pytest
import safetensors.torch
import torch

from support import is_shared
from tensord._deferred import Deferred, Recorder

STORED = torch.linspace(-3, 3, 24).reshape(4, 6) ** 3


@pytest.fixture
def recorder():
    return Recorder()


@pytest.fixture
def deferred(daemon, root, recorder):
    safetensors.torch.save_file({"w": STORED}, root / "model.safetensors")
    return recorder.tensors(daemon.client.open(root))["w"]


@pytest.mark.parametrize(
    "operations",
    [
        lambda t: t[...].to("cpu", torch.bfloat16).detach(),
        lambda t: t[1:3, ::2].half(),
        lambda t: t.half()[:, -1].contiguous(),
        lambda t: torch.nn.Parameter(t.data.bfloat16()),
    ],
)
def test_only_the_outcome_is_fetched(daemon, recorder, deferred, operations):
    got, wanted = operations(deferred), operations(STORED)
    assert type(got) is Deferred
    recorder.forget([deferred])
    recorder.finish()
    assert (type(got), got.requires_grad) == (type(wanted), wanted.requires_grad)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    assert is_shared(got.data_ptr())
    assert daemon.client.stats()["decoded_bytes_total"] == wanted.nbytes


def write_through_a_slice(tensor):
    alias, earlier = tensor.detach(), tensor.half()
    tensor[1].zero_()
    return torch.cat([alias.half(), earlier])


def add_unseen(tensor):
    with torch._C.DisableTorchFunction():
        return tensor + 1


def write_under_a_slice(tensor):
    row = tensor[1]
    tensor += 1
    return row.half()


@pytest.mark.parametrize(
    "operations",
    [
        lambda t: t.bfloat16().float(),
        lambda t: t.double()[1:][:, [0, 2]],
        lambda t: t[1:][0, None],
        lambda t: torch.stack([t, t.half().float()]).transpose(0, 2),
        lambda t: torch.tensor(t.tolist()) + t[0, 0].item(),
        lambda t: torch.from_numpy(t.numpy()),
        lambda t: torch.ones(4, 6).copy_(t),
        lambda t: pickle.loads(pickle.dumps(t)),
        lambda t: t.to("meta", torch.float16),
        copy.deepcopy,
        write_through_a_slice,
        write_under_a_slice,
        add_unseen,
    ],
)
def test_anything_else_is_done_in_the_worker(recorder, deferred, operations):
    got, wanted = operations(deferred), operations(STORED.clone())
    recorder.finish()
    assert (type(got), type(deferred)) == (type(wanted), torch.Tensor)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
