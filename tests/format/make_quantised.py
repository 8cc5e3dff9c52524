#!/usr/bin/env python3
"""Writes quantised/ with each scheme's own library.

Needs transformers, compressed-tensors, bitsandbytes and gptqmodel. SCHEME.tar is a model's folder,
with the codes in one shard and their scales in another. SCHEME.safetensors has the weight as the
library decodes it, in the library's own dtype.
"""

import io
import json
import shutil
import tarfile
from functools import partial
from pathlib import Path

import safetensors.torch
import torch

from quantisers import awq, bitsandbytes, comfy, compressed, compressed_in_order, fp8, gptq, mxfp4

FOLDER = Path(__file__).resolve().parent / "quantised"

# Where a library takes sizes that are not whole blocks or words, they are not.
SCHEMES = {
    "fp8-blocks": (partial(fp8, block=(8, 16)), (24, 48)),
    "fp8-experts": (partial(fp8, block=(8, 16), exponents=True), (3, 8, 32)),
    "fp8-bare": (comfy, (4, 3, 3, 3)),
    "ct-fp8-tensor": (partial(compressed, "float", 8, "tensor"), (20, 40)),
    "ct-fp8-channel": (partial(compressed, "float", 8, "channel"), (20, 40)),
    "ct-fp8-ragged": (partial(compressed, "float", 8, "block", block_structure=[16, 32]), (24, 48)),
    "ct-int4": (partial(compressed, "int", 4, "group", group_size=16), (20, 48)),
    "ct-int4-zeros": (
        partial(compressed, "int", 4, "group", group_size=16, symmetric=False),
        (20, 48),
    ),
    "ct-int4-ragged": (partial(compressed, "int", 4, "channel"), (20, 43)),
    "ct-int8": (partial(compressed, "int", 8, "channel", symmetric=False), (21, 42)),
    "ct-int2": (partial(compressed, "int", 2, "group", group_size=16), (20, 48)),
    "ct-int4-ordered": (partial(compressed_in_order, group=16), (20, 48)),
    "ct-mxfp4": (partial(compressed, "float", 4, "group", group_size=32), (20, 64)),
    "ct-mxfp8": (partial(compressed, "float", 8, "group", group_size=32), (20, 64)),
    "ct-nvfp4": (partial(compressed, "float", 4, "tensor_group", group_size=16), (20, 48)),
    "mxfp4": (mxfp4, (3, 64, 10)),
    "awq": (partial(awq, group=16), (24, 48)),
    "gptq-2": (partial(gptq, bits=2, group=16), (32, 64)),
    "gptq-4": (partial(gptq, bits=4, group=32, version=2), (24, 80)),
    "gptq-4-ordered": (partial(gptq, bits=4, group=16, shuffled=True), (32, 64)),
    "gptq-8": (partial(gptq, bits=8, group=-1), (32, 32)),
    "nf4": (partial(bitsandbytes, kind="nf4", nested=False), (21, 43)),
    "fp4-nested": (partial(bitsandbytes, kind="fp4", nested=True), (130, 130)),
}


def save_folder(path, settings, stored):
    first, *rest = stored
    shards = {"codes": {first: stored[first]}, "scales": {name: stored[name] for name in rest}}
    shards["codes"]["norm.weight"] = torch.ones(4, dtype=torch.bfloat16)
    files = {f"{name}.safetensors": safetensors.torch.save(each) for name, each in shards.items()}
    places = {key: f"{name}.safetensors" for name, each in shards.items() for key in each}
    files["model.safetensors.index.json"] = json.dumps({"weight_map": places}).encode()
    if settings:
        files["config.json"] = json.dumps({"quantization_config": settings}).encode()
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for name, data in files.items():
            header = tarfile.TarInfo(name)
            header.size = len(data)
            archive.addfile(header, io.BytesIO(data))


def main():
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    for scheme, (quantise, shape) in SCHEMES.items():
        torch.manual_seed(0)
        settings, stored, decode = quantise(torch.randn(shape) * torch.rand(shape[-1]))
        save_folder(FOLDER / f"{scheme}.tar", settings, {f"up.{k}": v for k, v in stored.items()})
        wanted = {"up.weight": decode().contiguous()}
        safetensors.torch.save_file(wanted, FOLDER / f"{scheme}.safetensors")


if __name__ == "__main__":
    main()
