"""Deferred tensors against the plain ones that they stand for."""

import copy
import functools
import pickle
import re

import pytest
import safetensors.torch
import torch

import tensord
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


RECORDED = [
    lambda t: t[...].to("cpu", torch.bfloat16).detach(),
    lambda t: t[1:3, ::2].half(),
    lambda t: t.half()[:, -1].contiguous(),
    lambda t: torch.nn.Parameter(t.data.bfloat16()),
    lambda t: t.bfloat16().float(),
    lambda t: t[1:][0].clone(),
    lambda t: torch.cat(t.chunk(3, dim=1)[::-1]),
    lambda t: torch.cat([t.narrow(1, 1, 2), t.split([5, 1], -1)[1]], dim=-1).half(),
    lambda t: torch.stack([t, t.half().float()], 1).transpose(0, 2).contiguous(),
    lambda t: torch.stack(t.unbind(1)[::2]).flatten(),
    lambda t: t.view(2, 2, 6).permute(1, 0, 2).reshape(4, -1),
    lambda t: t.T.half(),
    lambda t: t.reshape(1, 4, 2, 3).contiguous(memory_format=torch.channels_last),
    lambda t: t.select(0, -1).unsqueeze(0).movedim(0, 1).half(),
]


def assert_same_tensor(got, wanted):
    assert (type(got), got.requires_grad) == (type(wanted), wanted.requires_grad)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0, check_stride=True)


@pytest.mark.parametrize("operations", RECORDED)
def test_only_the_outcome_is_fetched(daemon, recorder, deferred, operations):
    got, wanted = operations(deferred), operations(STORED)
    assert type(got) is Deferred
    recorder.forget([deferred])
    recorder.finish()
    assert_same_tensor(got, wanted)
    assert is_shared(got.data_ptr())
    assert daemon.client.stats()["decoded_bytes_total"] == wanted.nbytes


def test_what_is_recorded_is_computed_here_if_the_daemon_fails(daemon, root):
    safetensors.torch.save_file({"w": STORED}, root / "model.safetensors")
    failures = []
    recorder = Recorder(on_failure=failures.append)
    deferred = recorder.tensors(tensord.connect().open(root), lambda: {"w": STORED.clone()})["w"]
    outcomes = [operations(deferred) for operations in RECORDED]
    daemon.__exit__()
    row = deferred[1]
    deferred.zero_()
    recorder.finish()
    assert isinstance(failures[0], tensord.UnavailableError)
    assert not row.any()
    for got, operations in zip(outcomes, RECORDED, strict=True):
        assert_same_tensor(got, operations(STORED))


@pytest.mark.parametrize(
    "operations",
    [
        lambda t: t.view(5, -1),
        lambda t: t.T.view(-1),
        lambda t: t[7],
        lambda t: torch.cat([t, t.T]),
        lambda t: torch.stack([t], 3),
    ],
)
def test_a_mistake_gets_pytorchs_own_error(deferred, operations):
    with pytest.raises((RuntimeError, IndexError)) as wanted:
        operations(STORED)
    with pytest.raises(wanted.type, match=re.escape(str(wanted.value))):
        operations(deferred)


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


def write_under_a_view_of_a_stack(tensor):
    stack = torch.stack([tensor, tensor])
    view, earlier = stack[1].T, stack.clone()
    stack.mul_(2)
    return torch.cat([view.flatten(), earlier.flatten()])


@pytest.mark.parametrize(
    "operations",
    [
        lambda t: torch.cat([t, t.half()]),
        lambda t: torch.cat([t, torch.ones(1, 6)]),
        lambda t: t.view(torch.int32),
        lambda t: functools.reduce(lambda x, _: x.T.contiguous(), range(40), t),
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
        write_under_a_view_of_a_stack,
        add_unseen,
    ],
)
def test_anything_else_is_done_in_the_worker(recorder, deferred, operations):
    got, wanted = operations(deferred), operations(STORED.clone())
    recorder.finish()
    assert (type(got), type(deferred)) == (type(wanted), torch.Tensor)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
