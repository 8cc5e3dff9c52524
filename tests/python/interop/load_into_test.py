"""tensord.torch.load_into."""

import pytest
import safetensors.torch
import torch
from sentence_transformers import SentenceTransformer

import tensord
from support import is_shared

TOKENS = torch.tensor([1, 5, 2])


class Tied(torch.nn.Sequential):
    def __init__(self, width=4):
        nn = torch.nn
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
    assert tensord.torch.load_into(model, root) == ([], [])
    assert model[2].weight is model[0].weight
    assert (model[0].weight.requires_grad, model[2].bias.requires_grad) == (True, False)
    assert all(is_shared(tensor.data_ptr()) for tensor in model.state_dict().values())
    assert model[1].num_batches_tracked == 7
    assert torch.equal(model(TOKENS), original(TOKENS))


def test_dtypes(original, root):
    model = Tied()
    tensord.torch.load_into(model, root, dtype="bf16")
    assert {t.dtype for t in model.state_dict().values()} == {torch.bfloat16, torch.int64}
    tensord.torch.load_into(model.double(), root)
    assert torch.equal(model(TOKENS), original.double()(TOKENS))


def test_a_mismatch_leaves_the_module_alone(original, root):
    wrapped = torch.nn.ModuleDict({"net": Tied()})
    before = wrapped.net[0].weight
    with pytest.raises(ValueError, match=r"Missing: net\.0\.weight.*Unexpected: .*1\.bias"):
        tensord.torch.load_into(wrapped, root)
    with pytest.raises(ValueError, match=r"\[8, 4\], but the module expects \[8, 6\]"):
        tensord.torch.load_into(Tied(6), root)
    assert wrapped.net[0].weight is before

    wrapped["head"] = torch.nn.Linear(1, 1, bias=False)
    report = tensord.torch.load_into(wrapped, root, strict=False, rename=lambda name: name[4:])
    assert (report.missing_keys, report.unexpected_keys) == (["head.weight"], [])
    assert torch.equal(wrapped.net(TOKENS), original(TOKENS))


def test_a_buffer_left_on_the_meta_device_is_named(original, root):
    model = Tied()
    model.register_buffer("positions", torch.arange(3, device="meta"), persistent=False)
    with pytest.warns(UserWarning, match="positions"):
        tensord.torch.load_into(model, root)


def test_sentence_transformers(daemon, minilm):
    model = SentenceTransformer(str(minilm), device="cpu")
    wanted = model.encode(["One copy for all."])
    report = tensord.torch.load_into(model[0].auto_model, minilm, strict=False)
    assert report == ([], ["embeddings.position_ids"])
    assert all(is_shared(parameter.data_ptr()) for parameter in model.parameters())
    assert model.encode(["One copy for all."]) == pytest.approx(wanted, abs=1e-6)
