"""A real model, quantised by each scheme's own library."""

import json
import runpy
import subprocess
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

import tensord
from support import BIN

pytest.importorskip("compressed_tensors")

QUANTISERS = runpy.run_path(Path(__file__).parents[2] / "format" / "quantisers.py")
fp8, compressed = QUANTISERS["fp8"], QUANTISERS["compressed"]
SCHEMES = {
    "fp8": partial(fp8, block=(64, 64)),
    "ragged fp8": partial(compressed, "float", 8, "block", block_structure=[128, 128]),
    "int4": partial(compressed, "int", 4, "group", group_size=64, symmetric=False),
    "nvfp4": partial(compressed, "float", 4, "tensor_group", group_size=16),
}


def save_quantised(source, folder, quantise):
    """Returns its unquantised config, and its weights as the scheme's library decodes them."""
    config = json.loads((source / "config.json").read_text())
    weights = safetensors.torch.load_file(source / "model.safetensors")
    stored = {}
    for name, weight in weights.items():
        if "_proj" not in name:
            stored[name] = weight
            continue
        settings, parts, decode = quantise(weight)
        stored |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
        weights[name] = decode().bfloat16()
    folder.mkdir()
    safetensors.torch.save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return config, weights


def logits(model):
    with torch.no_grad():
        return model(torch.tensor([[504, 3575, 282, 4649, 314]])).logits


@pytest.mark.parametrize("scheme", SCHEMES)
def test_an_export_has_the_logits_of_the_dequantised_model(daemon, root, smollm, scheme):
    config, wanted = save_quantised(smollm, root / "quantised", SCHEMES[scheme])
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
