"""A patched from_pretrained against the plain one, over architectures and weight conversions."""

import re

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers import core_model_loading as ops
from transformers.conversion_mapping import register_checkpoint_conversion_mapping

import tensord
from tensord import _transformers_hooks
from tensord._deferred import Recorder
from tiny_models import assert_same_model, private_names, randomised, tiny_config

pytestmark = pytest.mark.filterwarnings("error::tensord.PrivateCopyWarning")

DTYPES = [torch.float32, torch.bfloat16]
FUSED_EXPERTS = {ops.MergeModulelist, ops.Concatenate}

UNCONVERTED = (
    "llama gpt2 gpt_neox opt bloom falcon phi3 gemma2 qwen2 qwen3 mistral olmo2 mamba gpt_oss bert "
    "roberta modernbert t5 bart whisper vit dinov2 clip llava wav2vec2 dory"
)
# Each with the conversions that its loading must go through.
ARCHITECTURES = {name: set() for name in UNCONVERTED.split()} | {
    "mixtral": FUSED_EXPERTS,
    "qwen3_moe": FUSED_EXPERTS,
    "deepseek_v3": FUSED_EXPERTS,
    "hy_v3": FUSED_EXPERTS,
    "nomic_bert": {ops.Chunk},
    "sarvam_moe": {ops.Split},
    "qwen3_vl_moe": {ops.Transpose},
    "kimi_k25": {ops.PermuteForRope},
    "inkling2_text": {ops.Interleave},
    "inkling2_loop_text": {ops.Inkling2LoopMergeMessageQueries, ops.Inkling2LoopDequantizeExperts},
}
SETTINGS = {"wav2vec2": {"conv_dim": [8] * 7}}

# Conversions that the models above lack: the operation, then the shapes in the file and the model.
EXPERT, EXPERTS = (4, 2), (2, 8, 2)
SEPARATE = {f"{kind}.{number}": EXPERT for kind in ("gate", "up") for number in range(4)}
QKV = {"q": (8, 2), "k": (8, 2), "v": (8, 2)}
CONVERSIONS = [
    (ops._IdentityOp(), {"same": (2, 2)}, {"same": (2, 2)}),
    (ops.Transpose(), {"stored": (2, 3)}, {"used": (3, 2)}),
    (ops.Conv3dToLinear(3, (2, 2, 2)), {"stored": (4, 3, 2, 2, 2)}, {"used": (4, 24)}),
    (ops.LinearToConv3d(3, (2, 2, 2)), {"stored": (4, 24)}, {"used": (4, 3, 2, 2, 2)}),
    (ops.VisionFuseAndPermuteForRope(0, ["q", "k"]), QKV, {"fused": (24, 2)}),
    (ops.VisionUnfuseAndPermuteForRope(0, ["q", "k"]), {"fused": (24, 2)}, QKV),
    (ops.ErnieFuseAndSplitTextVisionExperts(), SEPARATE, {"text": EXPERTS, "vision": EXPERTS}),
    (ops.Inkling2UnpadVocab(), {"stored": (8, 2)}, {"used": (5, 2)}),
]
# The loader takes no pattern with a wildcard as a target, so only saving uses these.
SAVING_CONVERSIONS = [
    (ops.SplitModulelist(), ["text"], ["expert.*"]),
    (ops.ErnieSplitAndDecoupleTextVisionExperts(), ["text", "vision"], ["gate.*", "up.*"]),
]


@pytest.fixture
def computed(monkeypatch):
    """The names of the parameters that the daemon did not make, in all of a test's loads."""
    names, share = set(), _transformers_hooks.share

    def note(tensors, client):
        names.update(name for name, t in tensors.items() if isinstance(t, torch.nn.Parameter))
        share(tensors, client)

    monkeypatch.setattr(_transformers_hooks, "share", note)
    return names


def load_and_compare(model_class, folder, dtype):
    with tensord.patch():
        model, report = model_class.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not report["missing_keys"]
    assert_same_model(model, model_class.from_pretrained(folder, dtype=dtype))
    assert private_names(model) == []
    return model


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture(daemon, root, computed, name):
    original = transformers.AutoModel.from_config(tiny_config(name, **SETTINGS.get(name, {})))
    randomised(original).save_pretrained(root)
    for dtype in DTYPES:
        model = load_and_compare(transformers.AutoModel, root, dtype)
        used = [each for each in model._weight_conversions if isinstance(each, ops.WeightConverter)]
        assert {type(op) for each in used for op in each.operations} >= ARCHITECTURES[name]
    assert computed == set()


@pytest.mark.parametrize(
    ("operation", "stored", "used"), CONVERSIONS, ids=[type(c[0]).__name__ for c in CONVERSIONS]
)
def test_a_conversion(daemon, root, computed, operation, stored, used):
    class Config(transformers.PreTrainedConfig):
        model_type = f"converted_by_{type(operation).__name__}"

    class Model(transformers.PreTrainedModel):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            for name, shape in used.items():
                self.add_module(name, torch.nn.ParameterDict({"weight": torch.empty(shape)}))
            self.post_init()

    def patterns(names):
        return list(dict.fromkeys(re.sub(r"\d+", "*", f"{name}.weight") for name in names))

    converter = ops.WeightConverter(patterns(stored), patterns(used), [operation])
    register_checkpoint_conversion_mapping(Config.model_type, [converter], overwrite=True)
    Config(num_attention_heads=2, unpadded_vocab_size=5).save_pretrained(root)
    weights = {f"{name}.weight": torch.rand(shape) for name, shape in stored.items()}
    save_file(weights, root / "model.safetensors")
    for dtype in DTYPES:
        assert len(load_and_compare(Model, root, dtype)._weight_conversions) == 1
    assert computed == set()


@pytest.mark.parametrize(("operation", "sources", "targets"), SAVING_CONVERSIONS)
def test_a_conversion_that_only_saving_uses(daemon, root, operation, sources, targets):
    def convert(weights, dtype):
        inputs = {name: [weights[name].to(dtype)] for name in sources}
        return operation.convert(inputs, sources, targets, config=None)

    plain = {name: torch.rand(EXPERTS) for name in sources}
    save_file(plain, root / "model.safetensors")
    for dtype in DTYPES:
        got = convert(Recorder().tensors(daemon.client.open(root)), dtype)
        torch.testing.assert_close(got, convert(plain, dtype), rtol=0, atol=0)


def test_no_kind_of_conversion_is_left_out():
    kinds = {kind for kind in ops.ConversionOps.__subclasses__() if kind.__module__ == ops.__name__}
    tested = {type(operation) for operation, _, _ in CONVERSIONS + SAVING_CONVERSIONS}
    assert tested.union(*ARCHITECTURES.values()) == kinds
