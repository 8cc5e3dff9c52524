"""Quantises a weight in each scheme. The scheme's own library packs it, and decodes it again.

Each function returns the quantization_config, the stored tensors with the codes first, and a
function that runs the library's dequantiser.
"""

import json
from functools import partial

import safetensors.torch
import torch


def fp8(weight, block, exponents=False):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    blocks = weight.float().unflatten(-1, (-1, block[1])).unflatten(-3, (-1, block[0]))
    scales = blocks.abs().amax((-3, -1), keepdim=True).clamp(min=1e-12) / 448
    if exponents:
        scales = scales.log2().ceil().exp2()
    codes = (blocks / scales).to(torch.float8_e4m3fn).reshape(weight.shape)
    scales = scales.squeeze((-3, -1)).to(torch.float8_e8m0fnu if exponents else torch.float32)
    settings = {"quant_method": "fp8", "weight_block_size": block}
    stored = {"weight": codes, "weight_scale_inv": scales}
    return settings, stored, lambda: Fp8Dequantize(None)._dequantize_one(codes, scales)


def comfy(weight):
    scale = weight.abs().max() / 448
    codes = (weight / scale).to(torch.float8_e4m3fn)
    return None, {"weight": codes, "scale_weight": scale}, lambda: codes.float() * scale


def compressed(kind, bits, strategy, weight, **options):
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    is_nvfp4 = strategy == "tensor_group"
    is_mx = kind == "float" and strategy == "group"
    if is_nvfp4 or is_mx:
        options["scale_dtype"] = torch.uint8 if is_mx else torch.float8_e4m3fn
    args = QuantizationArgs(type=kind, num_bits=bits, strategy=strategy, **options)
    scheme = QuantizationScheme(targets=["Linear"], weights=args)
    weight = weight.bfloat16()
    rows, columns = weight.shape
    block = args.block_structure or [
        rows if strategy == "tensor" else 1,
        args.group_size or columns,
    ]
    high, low = (
        sign * torch.nn.functional.max_pool2d(sign * weight[None], block, ceil_mode=True)[0]
        for sign in (1, -1)
    )
    state = {"weight": weight}
    if is_nvfp4:
        state["weight_global_scale"] = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(low, high, args, state.get("weight_global_scale"))
    state["weight_scale"] = scale.reshape(1) if strategy == "tensor" else scale
    if not args.symmetric:
        state["weight_zero_point"] = zero
    name = "nvfp4-pack" if is_nvfp4 else "pack" if kind == "int" else "float"
    if is_mx:
        name = "mxfp4-pack" if bits == 4 else "mxfp8"
    compressor = BaseCompressor.get_value_from_registry(f"{name}-quantized")
    stored = compressor.compress(state, scheme)
    codes = "weight_packed" if "pack" in name else "weight"
    settings = {
        "quant_method": "compressed-tensors",
        "format": f"{name}-quantized",
        "config_groups": {"group_0": scheme.model_dump(mode="json")},
    }
    stored = {key: stored[key].contiguous() for key in (codes, *stored)}
    return settings, stored, lambda: compressor.decompress(stored, scheme)["weight"]


def compressed_in_order(weight, group):
    """Today's library has no activation order, so this shuffles the columns that it has packed."""
    from compressed_tensors.compressors import pack_to_int32, unpack_from_int32

    settings, stored, decode = compressed("int", 4, "group", weight, group_size=group)
    order = torch.randperm(weight.shape[1])
    codes = unpack_from_int32(stored["weight_packed"], 4, weight.shape)[:, order]
    shuffled = {"weight_packed": pack_to_int32(codes, 4).contiguous()}
    shuffled["weight_g_idx"] = (order // group).int()
    return settings, stored | shuffled, lambda: decode()[:, order]


def mxfp4(weight):
    """Its writer needs a GPU, but any bytes are valid codes. Only the weight's shape is used."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    experts, inputs, outputs = weight.shape
    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(110, 130, blocks.shape[:-1], dtype=torch.uint8)
    stored = {"weight_blocks": blocks, "weight_scales": scales}
    return {"quant_method": "mxfp4"}, stored, lambda: convert_moe_packed_tensors(blocks, scales)


def _pack_groups(layer, pack, weight, groups):
    """Gives each group of each output a scale and a zero that span its values."""
    linear = torch.nn.Linear(*reversed(weight.shape), bias=False, dtype=torch.float16)
    linear.weight.data = weight.half()
    parts = [linear.weight.data[:, groups == each].float() for each in groups.unique()]
    low = torch.stack([part.amin(1).clamp(max=0) for part in parts], 1)
    high = torch.stack([part.amax(1).clamp(min=1e-3) for part in parts], 1)
    scales = ((high - low) / (2**layer.bits - 2)).half()
    pack(linear, scales, (-low / scales).round(), groups)


def awq(weight, group):
    from gptqmodel.nn_modules.qlinear.torch_awq import AwqTorchLinear
    from gptqmodel.quantization.awq.utils.packing_utils import dequantize_gemm

    outputs, inputs = weight.shape
    layer = AwqTorchLinear(4, group, False, False, inputs, outputs)
    _pack_groups(layer, layer.pack, weight, torch.arange(inputs) // group)
    stored = {key: getattr(layer, key) for key in ("qweight", "qzeros", "scales")}
    settings = {"quant_method": "awq", "bits": 4, "group_size": group, "version": "GEMM"}
    return settings, stored, lambda: dequantize_gemm(*stored.values(), 4, group).T


def gptq(weight, bits, group, version=1, shuffled=False):
    from gptqmodel import QuantizeConfig
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    outputs, inputs = weight.shape
    order = torch.randperm(inputs) if shuffled else torch.arange(inputs)
    layer = TorchLinear(bits, group, False, shuffled, inputs, outputs)
    _pack_groups(layer, layer.pack_original, weight, (order // layer.group_size).int())
    zeros = layer.qzeros.clone()
    if version == 1:
        convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(bits=bits))
    stored = {key: getattr(layer, key) for key in ("qweight", "qzeros", "scales", "g_idx")}
    layer.qzeros = zeros
    settings = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": shuffled}
    settings["checkpoint_format"] = "gptq" if version == 1 else "gptq_v2"
    return settings, stored, lambda: layer.dequantize_weight().T


def bitsandbytes(weight, kind, nested):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    codes, state = quantize_4bit(weight, quant_type=kind, compress_statistics=nested)
    stored = {"weight": codes} | {f"weight.{k}": v for k, v in state.as_dict(packed=True).items()}
    settings = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    return settings, stored, lambda: dequantize_4bit(codes, state)


#: Schemes whose blocks suit SmolLM2, and whose libraries are in the group interop.
FOR_MODELS = {
    "FP8": partial(fp8, block=(64, 64)),
    "FP8 with short blocks": partial(compressed, "float", 8, "block", block_structure=[128, 128]),
    "packed int4": partial(compressed, "int", 4, "group", group_size=64, symmetric=False),
    "NVFP4": partial(compressed, "float", 4, "tensor_group", group_size=16),
}

#: More for the benchmark, each with the package that it needs.
FOR_TIMING = {
    "MXFP4": (lambda weight: mxfp4(weight[None]), "transformers"),
    "nf4": (partial(bitsandbytes, kind="nf4", nested=True), "bitsandbytes"),
    "AWQ": (partial(awq, group=64), "gptqmodel"),
    "GPTQ": (partial(gptq, bits=4, group=64, shuffled=True), "gptqmodel"),
}


def quantise_model(source, scheme, folder=None, config=None, *, quickly=False):
    """Quantises the projections in a safetensors file, and saves the model if `folder` is given.

    With `quickly`, the first projection of each shape stands for the rest.
    Returns, for each weight, a function that gives it as the scheme's library decodes it.
    """
    quantise = FOR_MODELS.get(scheme) or FOR_TIMING[scheme][0]
    stored, decoders, by_shape = {}, {}, {}
    for name, weight in safetensors.torch.load_file(source).items():
        parts, decoders[name] = {"weight": weight}, weight.detach
        if "_proj" in name:
            if not quickly or weight.shape not in by_shape:
                by_shape[weight.shape] = quantise(weight)
            settings, parts, decoders[name] = by_shape[weight.shape]
        stored |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
    if folder is not None:
        folder.mkdir()
        stored = {name: part.contiguous() for name, part in stored.items()}
        safetensors.torch.save_file(stored, folder / "model.safetensors")
        config = (config or {}) | {"quantization_config": settings}
        (folder / "config.json").write_text(json.dumps(config))
    return decoders
