"""Jobs that load through other libraries' own calls: patched if they are given an endpoint."""

import os
import time
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import tensord

_SMALL = {"hidden_size": 1024, "num_attention_heads": 16, "num_key_value_heads": 4}
_TINY = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64, "num_hidden_layers": 1}

#: The settings of the models that are made up. Each is about 1.7 GB in bf16.
MIXTURES: dict[str, dict[str, int]] = {
    "mixtral": _SMALL | {"intermediate_size": 3584, "num_hidden_layers": 9},
    "qwen3_moe": _SMALL
    | {
        "moe_intermediate_size": 512,
        "num_experts": 64,
        "num_hidden_layers": 8,
        "vocab_size": 16000,
    },
}


def import_libraries() -> None:
    """It takes seconds, so workers are forked afterwards."""
    import transformers

    for kind in ("llama", *MIXTURES):
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[kind]]
    transformers.logging.disable_progress_bar()


def _patch(endpoint: str | None) -> None:
    if endpoint:
        os.environ["TENSORD_ENDPOINT"] = endpoint
        tensord.patch()


def _model(folder: str, dtype: str) -> Any:
    import transformers

    wanted = torch.float32 if dtype == "f32" else "auto"
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=wanted)


def pretrained(folder: str, dtype: str, endpoint: str | None = None) -> list[torch.Tensor]:
    _patch(endpoint)
    return list(_model(folder, dtype).parameters())


def save_model(folder: str, kind: str, is_tiny: bool) -> list[torch.Tensor]:
    import transformers

    settings = MIXTURES.get(kind, {})
    if is_tiny:
        settings = {name: min(size, 16) for name, size in settings.items()} | _TINY
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="500MB")
    return []


def state_dict(path: str, endpoint: str | None = None) -> list[torch.Tensor]:
    """As a script does it: reads a file, and copies that into a module's own f32 tensors."""
    _patch(endpoint)
    state = torch.load(path) if path.endswith(".pt") else safetensors.torch.load_file(path)
    module = torch.nn.ParameterList(torch.empty(tensor.shape) for tensor in state.values())
    module.load_state_dict({str(number): tensor for number, tensor in enumerate(state.values())})
    return list(module.parameters())


def share(path: str, endpoint: str) -> float:
    """The seconds that it takes to share a private f32 copy."""
    tensors = safetensors.torch.load_file(path).values()
    module = torch.nn.ParameterList(tensor.float() for tensor in tensors)
    start = time.perf_counter()
    found = tensord.torch.share(module, client=tensord.connect(endpoint))
    seconds = time.perf_counter() - start
    assert found.private_bytes == 0
    return seconds


def _merged(folder: str) -> Any:
    import peft

    lora = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(_model(folder, "f32"), lora).merge_and_unload()
    tensord.torch.share(model)
    return model


def _diffusion(folder: str) -> Any:
    import diffusers

    if not Path(folder).exists():
        unet = diffusers.UNet2DModel(block_out_channels=(128, 256, 256, 256)).half()
        diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()).save_pretrained(folder)
    return diffusers.DiffusionPipeline.from_pretrained(folder, dtype=torch.float32).unet


def _rank(folder: str, rank: int, port: str) -> Any:
    from transformers import AutoModelForCausalLM
    from transformers.distributed import DistributedConfig

    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    split = DistributedConfig(tp_size=2)
    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, distributed_config=split
    )


def shared_part(endpoint: str, library: str, folder: str, *rest: Any) -> float:
    """How much of a model's memory is shared, from 0 to 1."""
    import sentence_transformers
    import timm

    _patch(endpoint)
    in_bf16 = {"device": "cpu", "model_kwargs": {"dtype": torch.bfloat16}}
    loaders = {
        "transformers": lambda: _model(folder, "f32"),
        "embedder": lambda: sentence_transformers.SentenceTransformer(folder, **in_bf16),
        "reranker": lambda: sentence_transformers.CrossEncoder(folder, **in_bf16),
        "diffusers": lambda: _diffusion(folder),
        "timm": lambda: timm.create_model(f"local-dir:{folder}", pretrained=True),
        "merged": lambda: _merged(folder),
        "rank": lambda: _rank(folder, *rest),
    }
    found = tensord.torch.report(loaders[library]())
    return float(found.shared_bytes / (found.shared_bytes + found.private_bytes))
