"""Every way to ask for tensors on a GPU from Python, against PyTorch's own."""

import shutil
import subprocess
import tempfile
import textwrap
import warnings
from pathlib import Path

import pytest
import safetensors.torch
import torch
from transformers import AutoModelForCausalLM

import rig
import tensord
from rig import DEVICE
from support import BIN, Daemon, output_of
from tensord import _fallback
from tensord._devices import is_read_only
from tiny_models import save_llama, save_model, tiny_config

pytestmark = pytest.mark.filterwarnings("error::tensord.PrivateCopyWarning")

TOKENS = torch.tensor([[1, 5, 2, 7]])


@pytest.fixture
def root():
    folder = Path(tempfile.mkdtemp(prefix="tensord-"))
    yield folder
    shutil.rmtree(folder)


@pytest.fixture
def serve(root, monkeypatch):
    monkeypatch.setenv("TENSORD_ENDPOINT", f"unix:{root}/sock")
    monkeypatch.setattr(_fallback, "_warned_of", set())
    return lambda *flags: Daemon(root, *flags)


@pytest.fixture
def daemon(serve):
    with serve("--gpu", "0") as running:
        yield running


@pytest.fixture
def stored(root):
    torch.manual_seed(0)
    tensors = {
        "large": torch.randn(3001, 1000).bfloat16(),
        "small": torch.randn(7).half(),
        "count": torch.tensor(3),
        "empty": torch.ones(0, 2),
        "narrow": torch.randn(4, 4).to(torch.float8_e4m3fn),
    }
    safetensors.torch.save_file(tensors, root / "w.safetensors")
    return tensors


def assert_on_device(got, wanted):
    assert got.keys() == wanted.keys()
    for name, tensor in got.items():
        assert (tensor.device.type, tensor.dtype) == (DEVICE.type, wanted[name].dtype), name
        assert torch.equal(tensor.cpu().double(), wanted[name].cpu().double()), name


def logits(model):
    with torch.no_grad():
        return model(TOKENS.to(DEVICE)).logits.cpu()


def run(code, *arguments, before=()):
    return output_of(rig.start("-c", textwrap.dedent(code), *arguments, before=before))


def test_each_call_shares_when_it_is_read_only(daemon, root, stored):
    checkpoint, how = daemon.client.open("w.safetensors"), {"device": DEVICE, "read_only": True}
    first = checkpoint.load(**how)
    with tensord.safe_open(root / "w.safetensors", "pt", **how) as file:
        others = [
            tensord.torch.load_file(root / "w.safetensors", **how),
            {name: checkpoint.get(name, **how) for name in stored},
            dict(zip(stored, checkpoint.get_many(stored, **how), strict=True)),
            {name: file.get_tensor(name) for name in stored},
        ]
        assert torch.equal(file.get_slice("large")[5:9, ::3].cpu(), stored["large"][5:9, ::3])
    for tensors in (first, *others):
        assert_on_device(tensors, stored)
        assert is_read_only(tensors["large"])
    assert daemon.client.stats()["gpu0_cached_bytes"] == 10 << 20
    shard = checkpoint.get("large", dtype="f32", shard=tensord.Shard(1, 1, 2), **how)
    assert_on_device({"": shard}, {"": stored["large"][:, 500:].float()})
    assert daemon.client.stats()["cached_bytes"] == 0


def test_other_calls_get_copies_that_can_be_written_to(daemon, root, stored):
    alone = tensord.torch.load_file(root / "w.safetensors", DEVICE)
    assert daemon.client.stats()["gpu0_cached_bytes"] == 0
    daemon.client.evict()
    shared = tensord.torch.load_file(root / "w.safetensors", DEVICE, read_only=True)
    copied = tensord.torch.load_file(root / "w.safetensors", DEVICE)
    assert daemon.client.stats()["cached_bytes"] == 0
    for own in (alone, copied):
        assert_on_device(own, stored)
        own["large"].zero_()
    assert_on_device(shared, stored)


@pytest.mark.parametrize("flags, why", [((), "--gpu"), (("--gpu", "0:4MiB"), "budget is 4")])
def test_what_is_not_shared_is_copied_with_a_warning(serve, root, stored, flags, why):
    with serve(*flags):
        assert_on_device(tensord.torch.load_file(root / "w.safetensors", DEVICE), stored)
        with pytest.warns(tensord.PrivateCopyWarning, match=why):
            own = tensord.torch.load_file(root / "w.safetensors", DEVICE, read_only=True)
    assert_on_device(own, stored)
    own["large"].zero_()


def test_numpy_has_no_gpu(daemon, stored):
    with pytest.raises(tensord.InvalidArgumentError, match="NumPy"):
        daemon.client.open("w.safetensors").get("small", framework="numpy", device=DEVICE)


def test_a_write_to_shared_weights_fails_and_harms_nobody_else(daemon, stored):
    shared = daemon.client.open("w.safetensors").load(device=DEVICE, read_only=True)
    code = """if True:
        import rig, tensord
        checkpoint = tensord.connect().open("w.safetensors")
        weight = checkpoint.get("large", device=rig.DEVICE, read_only=True)
        print("got it", flush=True)
        weight.zero_()
        rig.synchronise()"""
    writer = rig.start("-c", code)
    assert writer.communicate()[0] == "got it\n"
    assert writer.returncode != 0
    assert_on_device(shared, stored)


@pytest.mark.parametrize("read_only", [False, True])
def test_load_into_shares_parameters_and_never_buffers(daemon, root, read_only):
    def build():
        module = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64))
        module.register_buffer("unsaved", torch.ones(2), persistent=False)
        return module

    saved, module = build(), build()
    torch.save(saved.state_dict(), root / "m.pt")
    tensord.torch.load_into(module, "m.pt", device=DEVICE, read_only=read_only)
    assert_on_device(module.state_dict(), saved.state_dict())
    assert {is_read_only(each) for each in module.parameters()} == {read_only}
    assert module.unsaved.device.type == DEVICE.type
    module(torch.randn(4, 64, device=DEVICE))  # It updates its running statistics.
    assert module[1].num_batches_tracked.item() == 1


def test_a_load_hook_that_writes_gets_a_copy(daemon, root):
    saved, module = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
    torch.save(saved.state_dict(), root / "m.pt")

    def double(_, state, *rest):
        state["bias"] = state["bias"].to(DEVICE).mul_(2)

    module.register_load_state_dict_pre_hook(double)
    with warnings.catch_warnings(action="ignore"):
        tensord.torch.load_into(module, "m.pt", device=DEVICE, read_only=True)
    assert torch.equal(module.bias.cpu(), 2 * saved.bias)


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_transformers_has_its_own_logits_also_after_the_daemon_is_killed(daemon, root, kind):
    folder = save_model(AutoModelForCausalLM, tiny_config(kind), root / "model")
    how = {"dtype": torch.float32, "device_map": {"": DEVICE}}
    with tensord.patch(share_gpu=True):
        patched = AutoModelForCausalLM.from_pretrained(folder, **how)
    cached = daemon.client.stats()["gpu0_cached_bytes"]
    strict = tensord.transformers.from_pretrained(
        AutoModelForCausalLM, folder, dtype="f32", device=DEVICE, read_only=True
    )
    with tensord.patch():
        private = AutoModelForCausalLM.from_pretrained(folder, **how)
    assert daemon.client.stats()["gpu0_cached_bytes"] == cached <= 4 << 20
    daemon.process.kill()
    wanted = logits(AutoModelForCausalLM.from_pretrained(folder, **how))
    for model in (patched, strict, private):
        assert {is_read_only(each) for each in model.parameters()} == {model is not private}
        assert torch.equal(logits(model), wanted)
    private.lm_head.weight.detach().zero_()
    assert torch.equal(logits(patched), wanted)


def test_diffusers_shares_its_weights_in_one_batch(daemon, root):
    diffusers = pytest.importorskip("diffusers")
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    saved = diffusers.UNet2DModel(block_out_channels=[4], norm_num_groups=1, **blocks)
    saved.save_pretrained(root / "unet")
    with tensord.patch(share_gpu=True):
        model = diffusers.UNet2DModel.from_pretrained(root / "unet", device_map={"": DEVICE})
    assert_on_device(model.state_dict(), saved.state_dict())
    assert all(map(is_read_only, model.parameters()))
    assert daemon.client.stats()["gpu0_segments"] == 1


def test_patched_safetensors_shares_and_buffers_are_still_private(daemon, root):
    saved, module = torch.nn.BatchNorm1d(8), torch.nn.BatchNorm1d(8)
    safetensors.torch.save_file(saved.state_dict(), root / "m.safetensors")
    with tensord.patch(share_gpu=True):
        state = safetensors.torch.load_file(root / "m.safetensors", str(DEVICE))
        module.load_state_dict(state, assign=True)
    assert is_read_only(module.weight)
    module(torch.randn(4, 8, device=DEVICE))
    assert module.num_batches_tracked.item() == 1


def test_run_starts_a_daemon_with_the_gpus(root, monkeypatch):
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(root))
    monkeypatch.setenv("TENSORD_ENDPOINT", f"unix:{root}/none")
    code = """
        import sys, rig, tensord, transformers
        model = transformers.AutoModel.from_pretrained(sys.argv[1], device_map={"": rig.DEVICE})
        print(tensord.connect().stats()["gpu0_held_bytes"])"""
    before = [BIN / "tensorctl", "run", "--share-gpu", "--"]
    assert int(run(code, save_llama(root / "model"), before=before)) > 0


def test_a_forked_child_gets_an_error_and_the_parent_goes_on(daemon, stored):
    code = """
        import os, rig, tensord
        checkpoint = tensord.connect().open("w.safetensors")
        weight = checkpoint.get("large", device=rig.DEVICE, read_only=True)
        if os.fork() == 0:
            del weight
            try:
                checkpoint.get("large", device=rig.DEVICE, read_only=True)
            except (tensord.Error, RuntimeError) as error:
                print("forked" in str(error), flush=True)
            os._exit(0)
        print(os.wait()[1], weight[5, 5].item())"""
    assert run(code).split() == ["True", "0", str(stored["large"][5, 5].item())]


def test_the_next_daemon_serves_the_same_memory(serve, root, stored):
    with subprocess.Popen(
        [BIN / "tensord-keeper", root / "keeper"], stderr=subprocess.PIPE
    ) as keeper:
        try:
            keeper.stderr.readline()
            for decodes in (True, False):
                with serve("--gpu", "0", "--keeper", root / "keeper") as daemon:
                    got = daemon.client.open("w.safetensors").load(device=DEVICE, read_only=True)
                    assert (daemon.client.stats()["decoded_bytes_total"] > 0) == decodes
                assert_on_device(got, stored)
                del got
        finally:
            keeper.kill()
