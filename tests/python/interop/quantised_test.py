"""A real model, quantised by each scheme's own library."""

import json
import subprocess
from functools import partial

import pytest
import safetensors.torch
import torch
import transformers

import tensord
from quantisers import FOR_MODELS, fp8, quantise_model
from support import BIN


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
