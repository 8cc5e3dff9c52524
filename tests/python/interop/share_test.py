"""tensord.torch.share and report."""

import copy
import mmap

import pytest
import torch
from torch import nn

import tensord
from support import Daemon, is_shared, run_worker
from tensord.torch import report, share


class Odd(nn.Module):
    """Ties, views, strides and dtypes of every awkward kind."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.convolution = nn.Conv2d(8, 16, 3).to(memory_format=torch.channels_last)
        self.embedding = nn.Embedding(64, 128)
        self.head = nn.Linear(128, 64, bias=False)
        self.head.weight = self.embedding.weight
        self.transposed = nn.Parameter(self.embedding.weight.detach().T[3:])
        self.norms = nn.ModuleList(nn.BatchNorm1d(4) for _ in range(2))
        raw = torch.arange(64, dtype=torch.uint8)
        self.register_buffer("bytes", raw[3:20])
        self.register_buffer("words", raw.view(torch.int64)[2:5], persistent=False)
        self.register_buffer("repeated", torch.rand(3).expand(5, 3))
        self.register_buffer("empty", torch.empty(0, 2))
        self.register_buffer("elsewhere", torch.empty(2, device="meta"))
        self.plain = torch.rand(7, dtype=torch.complex64)


def tensors(module):
    return [*module.parameters(), *module.buffers(), module.plain]


def test_only_the_memory_changes(daemon):
    module, wanted = Odd(), Odd()
    objects, before = tensors(module), report(module)
    assert (before.shared_bytes, before.private["embedding.weight"]) == (0, 64 * 128 * 4)
    assert share(module) == report(module) == (before.private_bytes, 0, {})
    for got, same, other in zip(tensors(module), objects, tensors(wanted), strict=True):
        assert got is same
        assert got.requires_grad == other.requires_grad
        torch.testing.assert_close(got, other, rtol=0, atol=0, check_stride=True)
        assert is_shared(got.data_ptr()) or got.is_meta or got.numel() == 0

    stored = daemon.client.stats()["decoded_bytes_total"]
    assert stored < before.private_bytes  # The two norms are equal.
    assert share(wanted).private_bytes == 0
    assert daemon.client.stats()["decoded_bytes_total"] == stored

    with torch.no_grad():
        module.head.weight[40, 5] = 9
        module.norms[0].weight.zero_()
        module.bytes[-1] = 200
    assert module.transposed[2, 40] == 9
    assert module.words.view(torch.uint8)[3] == 200
    assert wanted.head.weight[40, 5] != 9
    assert module.norms[1].weight.all()
    assert report(module).private["embedding.weight"] == mmap.PAGESIZE
    assert share(module).private_bytes == 0
    assert module.transposed[2, 40] == 9


def test_training_goes_on_as_it_would_have(daemon):
    plain = nn.Sequential(nn.Linear(32, 32), nn.LSTM(32, 8))
    shared = copy.deepcopy(plain)
    optimisers = [torch.optim.SGD(each.parameters(), 0.1) for each in (plain, shared)]
    share(shared)
    for module, optimiser in zip((plain, shared), optimisers, strict=True):
        module(torch.ones(2, 32))[0].sum().backward()
        optimiser.step()
    torch.testing.assert_close(shared.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert report(shared).shared_bytes == 0


def test_inference_tensors_move_and_those_of_other_processes_stay(daemon):
    with torch.inference_mode():
        frozen = nn.Linear(4, 4)
    assert share(frozen).private_bytes == 0
    assert frozen.weight.is_inference()
    hogwild = nn.Linear(4, 4).share_memory()
    assert list(share(hogwild).private) == ["weight", "bias"]
    assert hogwild.weight.is_shared()


def test_a_full_budget_leaves_the_values(root):
    module = nn.ParameterList(torch.full((40 << 18,), float(number)) for number in range(2))
    with Daemon(root, "--cache-size", "50MiB") as daemon, pytest.raises(tensord.OutOfMemoryError):
        share(module, client=daemon.client)
    assert list(report(module).private) == ["1"]
    assert [weight.unique().item() for weight in module] == [0, 1]


def test_the_workers_own_copies_go_back_as_it_proceeds(daemon):
    code = """
        import re, torch, tensord.torch

        def private_mib():
            return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10

        torch.empty(6 << 20)  # From now on, the allocator keeps blocks of this size in its heap.
        module = torch.nn.ParameterList(torch.rand(1 << 20) for _ in range(80))
        client, seen = tensord.connect(), []
        move = client._share
        client._share = lambda *call: seen.append(private_mib()) or move(*call)
        tensord.torch.share(module, client=client)
        print(*(seen[0] - size for size in [*seen[1:], private_mib()]))
    """
    freed = list(map(int, run_worker(code).split()))
    assert freed == pytest.approx([64, 128, 192, 256, 320], abs=8)
