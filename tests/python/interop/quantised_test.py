"""A real model, quantised by each scheme's own library."""

import json
import subprocess
from functools import partial

import pytest
import safetensors.torch
import torch
import transformers

import tensord
from quantisers import FOR_MODELS, fp8, mxfp4, quantise_model
from support import BIN, FIXTURES, Daemon
from tensord import _fallback
from tiny_models import tiny_config

QUANTISED = FIXTURES.parent / "quantised"


def logits(model):
    with torch.no_grad():
        return model(torch.tensor([[504, 3575, 282, 4649, 314]])).logits


@pytest.mark.parametrize("scheme", FOR_MODELS)
def test_an_export_has_the_logits_of_the_dequantised_model(daemon, root, smollm, scheme):
    config = json.loads((smollm / "config.json").read_text())
    decoders = quantise_model(smollm / "model.safetensors", scheme, root / "quantised", config)
    wanted = {name: decode().bfloat16() for name, decode in decoders.items()}
    got = tensord.connect().open("quantised").load(dtype="bf16", framework="torch")
    assert got.keys() == wanted.keys()
    assert all(torch.equal(got[name], wanted[name]) for name in wanted)

    (root / "config.json").write_text(json.dumps(config))
    export = ["export", "quantised", "--dtype", "bf16", "-o", root / "model.safetensors"]
    subprocess.run([BIN / "tensorctl", *export], check=True)
    load = partial(transformers.LlamaForCausalLM.from_pretrained, dtype=torch.bfloat16)
    theirs = load(None, config=transformers.LlamaConfig(**config), state_dict=wanted)
    assert torch.equal(logits(load(root)), logits(theirs))


def test_pytorch_s_own_casts_apply_no_scales(daemon, root):
    _, stored, decode = fp8(torch.randn(64, 64), block=(32, 32))
    safetensors.torch.save_file(stored, root / "model.safetensors")
    module = torch.nn.Linear(64, 64, bias=False)
    module.register_buffer("weight_scale_inv", torch.empty(2, 2))
    tensord.torch.load_into(module, "model.safetensors")
    assert torch.equal(module.weight, stored["weight"].float())
    checkpoint = tensord.connect().open("model.safetensors")
    get = partial(checkpoint.get, "weight", dtype="f32", framework="torch")
    assert torch.equal(get(scaled=False), module.weight)
    assert torch.equal(get(), decode())
    assert checkpoint.quantised() == [("weight", (64, 64), "fp8", list(stored), None)]


def test_safe_open_with_a_dtype_has_the_real_weights():
    client = tensord.connect("embedded:")
    for scheme in ("awq", "nf4"):
        wanted = safetensors.torch.load_file(QUANTISED / f"{scheme}.safetensors")["up.weight"]
        path = QUANTISED / f"{scheme}.tar"
        with tensord.safe_open(path, "pt", dtype=wanted.dtype, client=client) as file:
            assert file.keys() == ["norm.weight", "up.weight"]
            assert torch.equal(file.get_tensor("up.weight"), wanted)
            assert file.get_slice("up.weight").get_shape() == list(wanted.shape)
            assert torch.equal(file.get_slice("up.weight")[2:5], wanted[2:5])


def save_quantised(folder, kind, scheme):
    """Three layers, so that most weights are not the first of their kind."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3}
    config = tiny_config(kind, **sizes, head_dim=16, num_attention_heads=4, num_key_value_heads=4)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    stored = {}
    for name, weight in safetensors.torch.load_file(folder / "model.safetensors").items():
        stem, parts = name.removesuffix("weight"), {}
        if kind == "gpt_oss" and name.endswith("_proj"):
            settings, parts, _ = mxfp4(weight)
            parts = {key.removeprefix("weight"): part for key, part in parts.items()}
        elif kind != "gpt_oss" and ("_proj" in name or "experts" in name):
            settings, parts, _ = FOR_MODELS[scheme](weight)
        stored |= {stem + key: part for key, part in parts.items()} or {name: weight}
    safetensors.torch.save_file(stored, folder / "model.safetensors")
    config.quantization_config = settings | {"dequantize": True, "ignore": ["lm_head"]}
    config.save_pretrained(folder)


@pytest.mark.filterwarnings("error::tensord.PrivateCopyWarning")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "kind, scheme",
    [("llama", "FP8"), ("mixtral", "FP8"), ("llama", "packed int4"), ("gpt_oss", "MXFP4")],
)
def test_the_daemon_decodes_for_patched_transformers(daemon, root, moved, kind, scheme, dtype):
    save_quantised(root / "model", kind, scheme)
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, root / "model", dtype=dtype)
    with tensord.patch():
        ours = load()
    torch.testing.assert_close(ours.state_dict(), load().state_dict(), rtol=0, atol=0)
    assert tensord.torch.report(ours).private_bytes == 0
    assert sum(moved) < 1000


def test_transformers_decodes_by_itself_if_the_daemon_fails(root, monkeypatch):
    save_quantised(root / "model", "llama", "FP8")
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, root / "model")
    monkeypatch.setattr(_fallback, "_warned_of", set())
    with Daemon(root, "--cache-size", "200K") as small:
        monkeypatch.setenv("TENSORD_ENDPOINT", small.endpoints["unix"])
        with tensord.patch(), pytest.warns(tensord.PrivateCopyWarning, match="budget"):
            ours = load()
    torch.testing.assert_close(ours.state_dict(), load().state_dict(), rtol=0, atol=0)
