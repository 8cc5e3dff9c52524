"""tensord.torch.load_into."""

import argparse
import copy
import os
import warnings

import pytest
import safetensors.torch
import torch
from sentence_transformers import SentenceTransformer
from torch import nn

import tensord
from support import is_shared, output_of, start_worker
from tensord.torch import load_into

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TOKENS = torch.tensor([1, 5, 2])


class Tied(nn.Sequential):
    def __init__(self, width=4):
        super().__init__(nn.Embedding(8, width), nn.BatchNorm1d(width), nn.Linear(width, 8))
        self[2].weight = self[0].weight
        self[2].bias.requires_grad_(False)
        self.eval()


@pytest.fixture
def original(daemon, root):
    """Saved in bf16, with one name for the tied weight."""
    torch.manual_seed(5)
    model = Tied()
    model[1].running_mean.normal_()
    model[1].num_batches_tracked += 7
    safetensors.torch.save_model(model.bfloat16(), root / "model.safetensors")
    return model.float()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_weights_are_shared_and_stay_tied(original, root, device):
    with torch.device(device):
        model = Tied()
    assert load_into(model, root) == ([], [])
    assert model[2].weight is model[0].weight
    assert (model[0].weight.requires_grad, model[2].bias.requires_grad) == (True, False)
    assert all(is_shared(tensor.data_ptr()) for tensor in model.state_dict().values())
    assert model[1].num_batches_tracked == 7
    assert torch.equal(model(TOKENS), original(TOKENS))


def test_dtypes(original, root):
    model = Tied()
    load_into(model, root, dtype="bf16")
    assert {t.dtype for t in model.state_dict().values()} == {torch.bfloat16, torch.int64}
    with pytest.warns(tensord.PrivateCopyWarning):
        load_into(model.double(), root)
    with pytest.raises(tensord.InvalidArgumentError, match="f32, f16 or bf16"):
        load_into(model, root, dtype="i8")
    assert torch.equal(model(TOKENS), original.double()(TOKENS))


def test_a_mismatch_leaves_the_module_alone(original, root):
    wrapped = nn.ModuleDict({"net": Tied()})
    before = wrapped.net[0].weight
    with pytest.raises(ValueError, match=r"Missing: net\.0\.weight.*Unexpected: .*1\.bias"):
        load_into(wrapped, root)
    with pytest.raises(ValueError, match=r"\[8, 4\], but the module expects \[8, 6\]"):
        load_into(Tied(6), root)
    assert wrapped.net[0].weight is before

    wrapped["head"] = nn.Linear(1, 1, bias=False)
    report = load_into(wrapped, root, strict=False, rename=lambda name: name[4:])
    assert (report.missing_keys, report.unexpected_keys) == (["head.weight"], [])
    assert torch.equal(wrapped.net(TOKENS), original(TOKENS))


def test_a_buffer_left_on_the_meta_device_is_named(original, root):
    model = Tied()
    model.register_buffer("positions", torch.arange(3, device="meta"), persistent=False)
    with pytest.warns(UserWarning, match="positions"):
        load_into(model, root)


def saved(root, state, **options):
    torch.save(state, root / "state.pt", **options)
    return root / "state.pt"


def assert_same_state(got, wanted):
    torch.testing.assert_close(got.state_dict(), wanted.state_dict(), rtol=0, atol=0)


def load_both(module, path):
    """Loads `module`, which must then equal a copy that PyTorch loaded."""
    wanted = copy.deepcopy(module)
    wanted.load_state_dict(torch.load(path))
    assert load_into(module, path) == ([], [])
    assert_same_state(module, wanted)
    return module


def all_shared(module):
    return all(is_shared(parameter.data_ptr()) for parameter in module.parameters())


@pytest.fixture(params=[False, True], ids=["copying", "swapping"])
def either_way_of_loading(request):
    torch.__future__.set_swap_module_params_on_conversion(request.param)
    yield
    torch.__future__.set_swap_module_params_on_conversion(False)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_an_earlier_optimiser_trains_the_loaded_weights(
    original, root, device, either_way_of_loading
):
    with torch.device(device):
        model = Tied()
    optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
    load_into(model, root)
    assert all_shared(model)
    for each, step in [(model, optimiser), (original, torch.optim.SGD(original.parameters(), 0.5))]:
        each(TOKENS).sum().backward()
        step.step()
    assert_same_state(model, original)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_parameter_keeps_its_attributes_and_hooks(daemon, root, device):
    original, model, gradients = nn.LSTM(2, 3), nn.LSTM(2, 3, device=device), []
    model.bias_hh_l0.label = "mine"
    model.bias_hh_l0.register_hook(gradients.append)
    with torch.inference_mode():
        load_into(model, saved(root, original.state_dict()))
    output, _ = model(torch.ones(4, 2))
    output.sum().backward()
    assert torch.equal(output, original(torch.ones(4, 2))[0])
    assert (model.bias_hh_l0.label, len(gradients)) == ("mine", 1)


def test_what_pytorch_forgives_in_old_files(daemon, root):
    state = {
        name: tensor.reshape(-1) + 2 for name, tensor in nn.BatchNorm1d(3).state_dict().items()
    }
    assert load_both(nn.BatchNorm1d(3), saved(root, state)).num_batches_tracked == 2
    del state["num_batches_tracked"]
    assert all_shared(load_both(nn.BatchNorm1d(3), saved(root, state)))

    old = nn.utils.parametrizations.weight_norm(nn.Linear(2, 3))
    state = {"weight_g": torch.rand(3, 1), "weight_v": torch.rand(3, 2), "bias": torch.rand(3)}
    assert all_shared(load_both(old, saved(root, state)))

    lazy, original = nn.LazyLinear(3), nn.Linear(2, 3)
    with pytest.raises(ValueError, match="Missing: bias"):
        load_into(lazy, saved(root, {"weight": torch.ones(3, 5)}))
    assert lazy.has_uninitialized_params()
    load_into(lazy, saved(root, original.state_dict()))
    assert_same_state(lazy, original)
    assert all_shared(lazy)


def test_hooks_see_stored_values_and_loaded_weights(daemon, root):
    def before(module, state, prefix, *_):
        fused, shift = state.pop("fused"), state.pop("shift")
        state["0.weight"], state["1.weight"] = fused[:2], state.pop("other").t() * 1.1 + shift[1]
        module.kept = [state.pop("kept")]
        module[0].bias.data = state["0.bias"].bfloat16()

    def after(module, _):
        module.total = module[0].weight.sum().item()

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, bias=False)).bfloat16()
    model.register_load_state_dict_pre_hook(before)
    model.register_load_state_dict_post_hook(after)
    state = {"fused": torch.rand(4, 2), "0.bias": torch.rand(2), "kept": torch.ones(1)}
    with pytest.warns(tensord.PrivateCopyWarning, match=r": 1\.weight\. "):
        load_both(model, saved(root, state | {"other": torch.rand(2, 2), "shift": (0, 3)}))
    assert model.total == state["fused"][:2].bfloat16().sum().item()
    assert (type(model.kept[0]), model.kept[0].item()) == (torch.Tensor, 1)


class Versioned(nn.Linear):
    """Its first version stored the bias negated."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata.get("version", 1) < 2:
            state[f"{prefix}bias"] = -state[f"{prefix}bias"]
        super()._load_from_state_dict(state, prefix, metadata, *rest)


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_module_is_told_the_version_that_was_saved(daemon, root, is_zip):
    original, model = nn.Sequential(Versioned(2, 2)), nn.Sequential(Versioned(2, 2))
    state = original.state_dict()
    with pytest.warns(tensord.PrivateCopyWarning, match="bias"):
        load_both(model, saved(root, dict(state)))
    assert torch.equal(model[0].bias, -original[0].bias)

    path = saved(root, {"net": state}, _use_new_zipfile_serialization=is_zip)
    for source, options in [(root, {"prefix": "net"}), (path, {"rename": "net.{}".format})]:
        load_into(model := nn.Sequential(Versioned(2, 2)), source, **options)
        assert_same_state(model, original)

    checkpoint = daemon.client.open(path)
    path.unlink()
    with pytest.raises(tensord.UnsupportedError, match="the version of Versioned"):
        load_into(model, checkpoint, prefix="net.")


class Stateful(nn.Linear):
    def __init__(self, state=None):
        super().__init__(2, 2)
        self.state = state

    def get_extra_state(self):
        return self.state

    def set_extra_state(self, state):
        self.state = state


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_extra_state(daemon, root):
    extra = {"scale": 0.5, "kind": torch.int8, "tags": {b"\xff"}, "seen": [(torch.ones(1), None)]}
    state = nn.Sequential(Stateful(extra), Stateful(torch.tensor([7]))).state_dict()
    path = saved(root, {"model": state, "args": argparse.Namespace(trap=Trap(root / "ran"))})
    load_into(model := nn.Sequential(Stateful(), Stateful()), path, prefix="model.")
    assert (model[0].state, model[1].state) == (extra, 7)
    assert type(model[0].state["seen"][0][0]) is type(model[1].state) is torch.Tensor

    path = saved(root, Stateful({"trap": Trap(root / "ran")}).state_dict())
    with pytest.raises(tensord.UnsupportedError, match=r"_extra_state\.trap"):
        load_into(Stateful(), path, strict=False)
    with pytest.raises(tensord.UnsupportedError, match="_extra_state"):
        load_into(Stateful(), saved(root, Stateful(1)), strict=False)
    with pytest.raises(tensord.InvalidArgumentError, match="Missing: _extra_state"):
        load_into(Stateful(), saved(root, nn.Linear(2, 2).state_dict()))
    assert not (root / "ran").exists()


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_late_failure_undoes_what_hooks_did(daemon, root, device):
    def meddle(module, *_):
        module[1].bias.data.mul_(3)
        module.register_buffer("added", torch.ones(1))

    def fail(module, _):
        assert is_shared(module[0].weight.data_ptr())
        raise KeyError("too late")

    path = saved(root, nn.Sequential(Stateful(1), nn.Linear(2, 2)).state_dict())
    model = nn.Sequential(Stateful(2).to(device), nn.Linear(2, 2))
    before = copy.deepcopy(model)
    places = [(id(parameter), parameter.data_ptr()) for parameter in model.parameters()]
    model.register_load_state_dict_pre_hook(meddle)
    model.register_load_state_dict_post_hook(fail)
    with pytest.raises(KeyError, match="too late"):
        load_into(model, path, dtype="bf16")
    assert_same_state(model, before)
    assert [(id(parameter), parameter.data_ptr()) for parameter in model.parameters()] == places


def test_views_and_layouts_are_kept(daemon, root):
    model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.Linear(2, 2), nn.Linear(2, 2))
    state = {name: tensor + 1 for name, tensor in model.state_dict().items()}
    state["2.bias"] = state["1.bias"]
    model.to(memory_format=torch.channels_last)
    model[1].transposed = model[1].weight.detach().t()
    model[2].bias.data = model[1].bias.data
    with pytest.warns(tensord.PrivateCopyWarning, match=r": 0\.weight, 1\.weight\. "):
        load_both(model, saved(root, state))
    assert model[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert torch.equal(model[1].transposed, state["1.weight"].t())
    assert model[2].bias.data_ptr() == model[1].bias.data_ptr()


def test_a_load_state_dict_that_returns_nothing(daemon, root):
    class Terse(nn.Linear):
        def load_state_dict(self, state, strict=True):
            super().load_state_dict({name.lower(): value for name, value in state.items()}, strict)

    class AlwaysStrict(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict(state)

    with pytest.raises(ValueError, match="Missing: bias"):
        load_into(Terse(2, 2), saved(root, {"Weight": torch.eye(2)}))
    model = load_both(AlwaysStrict(2, 2), saved(root, nn.Linear(2, 2).state_dict()))
    assert all_shared(model)
    assert not model._load_state_dict_post_hooks


def test_a_module_made_in_inference_mode(original, root):
    with torch.inference_mode():
        model = Tied()
    load_into(model, root)
    assert torch.equal(model(TOKENS), original(TOKENS))


def test_pytorchs_quantised_modules_are_refused(daemon, root):
    with warnings.catch_warnings(action="ignore"):  # They are deprecated.
        model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(2, 2)))
        with pytest.raises(tensord.UnsupportedError, match="_packed_params"):
            load_into(model, saved(root, model.state_dict()))


def test_weights_that_only_the_file_ties_stay_apart(daemon, root):
    weight = torch.ones(2)
    model = nn.ParameterList([torch.zeros(2), torch.zeros(2)])
    load_into(model, saved(root, {"0": weight, "1": weight}))
    model[0].data.zero_()
    assert model[1].tolist() == [1, 1]


def test_a_prefix_and_a_load_that_mostly_misses(original, root):
    path = saved(root, {"model": original.state_dict(), "optimiser": {"step": torch.ones(())}})
    with pytest.warns(UserWarning, match="has only 8 of the module's 232 bytes.*prefix="):
        load_into(Tied(), path, strict=False)
    with pytest.raises(ValueError, match=r"They start with model\., optimiser\."):
        load_into(Tied(), path, prefix="net.")
    model = Tied()
    assert load_into(model, path, prefix="model.", read_only=True) == ([], [])
    assert_same_state(model, original)


def test_a_skipped_entry_is_never_passed_over(daemon, root):
    path = saved(root, {"weight": torch.eye(2), "bias": torch.ones(2).to_sparse()})
    with pytest.raises(tensord.UnsupportedError, match='"bias" is needed'):
        load_into(nn.Linear(2, 2), path, strict=False)
    assert load_into(nn.Linear(2, 2, bias=False), path, strict=False) == ([], ["bias"])


def test_each_rank_gets_its_own_part_of_a_dtensor(daemon, root):
    code = """
        import os, sys, warnings, torch, tensord.torch
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

        root, rank = sys.argv[1], int(sys.argv[2])
        warnings.simplefilter("error", tensord.PrivateCopyWarning)
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = f"file://{root}/store"
        torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        state = torch.load(f"{root}/state.pt")
        placements = {"rows": Shard(0), "columns": Shard(1), "one": Shard(0), "all": Replicate()}
        for device in ("cpu", "meta"):
            model = torch.nn.ParameterDict()
            for name, placement in placements.items():
                whole = torch.zeros(state[f"plain.{name}"].shape, device=device)
                model[name] = torch.nn.Parameter(distribute_tensor(whole, mesh, [placement]))
            kept = dict(model.items())
            tensord.torch.load_into(model, f"{root}/state.pt", prefix="plain.")
            for name, weight in kept.items():
                assert model[name] is weight and isinstance(weight, DTensor) and weight.is_cpu
                assert weight.placements == (placements[name],)
                assert torch.equal(weight.full_tensor(), state[f"plain.{name}"].float())
        print(model["rows"].to_local().untyped_storage().nbytes())

        sharded = fully_shard(torch.nn.Linear(4, 6, bias=False), mesh=mesh)
        tensord.torch.load_into(sharded, f"{root}/state.pt", prefix="linear.")
        assert torch.equal(sharded(torch.eye(4)), state["linear.weight"].t())
        torch.distributed.destroy_process_group()
    """
    shapes = {"rows": (5, 4), "columns": (4, 6), "one": (1, 3), "all": (3,)}
    state = {f"plain.{name}": torch.rand(shape).bfloat16() for name, shape in shapes.items()}
    saved(root, state | {"linear.weight": torch.rand(6, 4)})
    ranks = [start_worker(code, root, rank) for rank in range(2)]
    assert [output_of(rank) for rank in ranks] == ["48", "32"]


def test_sentence_transformers(daemon, minilm):
    model = SentenceTransformer(str(minilm), device="cpu")
    wanted = model.encode(["One copy for all."])
    report = load_into(model[0].auto_model, minilm, strict=False)
    assert report == ([], ["embeddings.position_ids"])
    assert all(is_shared(parameter.data_ptr()) for parameter in model.parameters())
    assert model.encode(["One copy for all."]) == pytest.approx(wanted, abs=1e-6)
