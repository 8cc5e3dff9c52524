"""Folders and pickles as the real libraries write them, against what those libraries read back."""

import array
import datetime
import io
import json
import pickle
import zipfile

import cloudpickle
import dill
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from diffusers import DDPMPipeline, DDPMScheduler, DiffusionPipeline, UNet2DModel
from peft import LoraConfig, get_peft_model, load_peft_weights
from safetensors.torch import load_file, save_file
from torch.export.pt2_archive._package import package_pt2
from torch.package import PackageExporter
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

import tensord
from quantisers import fp8
from support import FIXTURES
from tiny_models import save_pipeline


def open_(path):
    return tensord.connect("embedded:").open(path)


def assert_holds(path, wanted):
    served = open_(path).load(framework="torch")
    torch.testing.assert_close(dict(served), dict(wanted), rtol=0, atol=0)


def language_model():
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8}
    return GPTNeoXForCausalLM(GPTNeoXConfig(**sizes, num_hidden_layers=1, num_attention_heads=1))


def denoiser():
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"]}
    return UNet2DModel(block_out_channels=[4], norm_num_groups=1, layers_per_block=1, **blocks)


@pytest.mark.parametrize("variant", [None, "ema"])
def test_a_sharded_save_of_diffusers_replaces_an_earlier_one(root, variant):
    denoiser().save_pretrained(root, variant=variant)
    denoiser().save_pretrained(root, variant=variant, max_shard_size=4000)
    assert_holds(root, UNet2DModel.from_pretrained(root, variant=variant).state_dict())


def states_of(pipeline):
    parts = {k: v for k, v in pipeline.components.items() if isinstance(v, torch.nn.Module)}
    return torch.nn.ModuleDict(parts).state_dict()


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_a_pipeline_has_what_diffusers_loads(daemon, root, variant):
    folder = save_pipeline(root / "pipeline")
    save_file({"w": torch.ones(1)}, folder / "lora.safetensors")
    for file in (folder / "vae").glob("*fp16*"):
        file.unlink()
    wanted = states_of(
        DiffusionPipeline.from_pretrained(folder, variant=variant, dtype=torch.float32)
    )
    opened = daemon.client.open("pipeline", variant=variant)
    for checkpoint in (opened, pickle.loads(pickle.dumps(opened))):
        served = checkpoint.load(dtype="f32", framework="torch")
        torch.testing.assert_close(served, dict(wanted), rtol=0, atol=0)
    with pytest.raises(tensord.Error, match='Its variants: "fp16"'):
        daemon.client.open("pipeline", variant="bf16")


def test_a_pipeline_follows_its_components_folders(daemon, root):
    DDPMPipeline(denoiser(), DDPMScheduler()).save_pretrained(root, safe_serialization=False)
    index = json.loads((root / "model_index.json").read_text())
    (root / "model_index.json").write_text(json.dumps({"most": float("inf"), **index}))
    first = daemon.client.open(root)
    assert first.format == "diffusers"
    _, stored, decode = fp8(torch.randn(48, 48), block=(24, 24))
    save_file(stored, root / "unet" / "diffusion_pytorch_model.safetensors")
    with pytest.raises(tensord.UnsupportedError, match="no size of block"):
        daemon.client.open(root).load(dtype="f32")
    settings = {"quant_method": "fp8", "weight_block_size": [24, 24]}
    (root / "unet" / "config.json").write_text(json.dumps({"quantization_config": settings}))
    served = daemon.client.open(root).load(dtype="f32", framework="torch")
    torch.testing.assert_close(served, {"unet.weight": decode()}, rtol=0, atol=0)
    assert "unet.conv_in.weight" in first.load()


def test_a_trainer_s_output_names_its_checkpoints_and_each_is_its_adapter(root):
    step = root / "checkpoint-20"
    adapter = LoraConfig(r=1, target_modules=["dense"])
    get_peft_model(language_model(), adapter).save_pretrained(step)
    torch.save({"moment": torch.ones(1)}, step / "optimizer.pt")
    (root / "log.jsonl").write_text('{"loss": 1}\n')
    assert_holds(step, load_peft_weights(str(step), device="cpu"))
    with pytest.raises(tensord.Error, match=r'subfolders: "checkpoint-20"$'):
        open_(root)


def test_a_stale_index_gives_what_transformers_loads(root):
    language_model().save_pretrained(root, max_shard_size=1000)
    path = root / "model.safetensors.index.json"
    index = json.loads(path.read_text())
    files = index["weight_map"]
    first, last = min(files.values()), max(files.values())
    moved = next(name for name in files if files[name] == last and "layers" in name)
    copied = next(name for name in files if files[name] == first and "layers" in name)
    files.update({moved: first, "gone": first})
    path.write_text(json.dumps(index))
    later = {name: tensor.clone() for name, tensor in load_file(root / last).items()}
    save_file({**later, copied: load_file(root / first)[copied] + 1}, root / last)
    wanted = GPTNeoXForCausalLM.from_pretrained(root).state_dict()
    checkpoint = open_(root)
    for name in (moved, copied):
        assert torch.equal(checkpoint.get(name, framework="torch"), wanted[name])
    assert set(checkpoint.skipped()) == {"gone", copied}


def test_a_distributed_checkpoint_is_listed_and_loads_into_its_module(daemon, root):
    model, fresh = language_model(), language_model()
    writer = dcp.FileSystemWriter(root / "step", thread_count=3)
    dcp.save({"model": model.state_dict(), "step": 3}, storage_writer=writer, no_dist=True)
    listed = daemon.client.checkpoints()
    assert [name for name in listed if name.startswith("step")] == ["step/.metadata"]
    tensord.torch.load_into(fresh, root / "step", prefix="model")
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)
    data = root / "step" / "__0_1.distcp"
    data.write_bytes(data.read_bytes()[:-100])
    with pytest.raises(tensord.BadCheckpointError, match=r"__0_1\.distcp.*incomplete"):
        open_(root / "step")


def test_exported_programs_of_each_layout(root):
    models = {name: torch.nn.Linear(2, 3) for name in ("a", "b")}
    programs = {k: torch.export.export(v, (torch.ones(2),)) for k, v in models.items()}
    package_pt2(str(root / "two.pt2"), exported_programs=programs)
    assert_holds(root / "two.pt2", torch.nn.ModuleDict(models).state_dict())
    saved = io.BytesIO()
    torch.save(models["a"].state_dict(), saved)
    for mark, weights in [
        ("m/archive_format", "m/data/weights/model.pt"),
        ("serialized_exported_program.json", "serialized_state_dict.pt"),
    ]:
        with zipfile.ZipFile(root / "older.pt2", "w") as archive:
            archive.writestr(mark, "")
            archive.writestr(weights, saved.getvalue())
        assert_holds(root / "older.pt2", models["a"].state_dict())


def test_the_newest_dtypes_come_as_they_were_saved():
    served = open_(FIXTURES / "newest.pt").load(framework="torch", exclude="bits*")
    for name, tensor in served.items():
        wanted = torch.load(FIXTURES / "newest.pt")[name]
        assert tensor.dtype == wanted.dtype
        assert torch.equal(tensor.view(torch.uint8), wanted.view(torch.uint8))
    assert len(served) == 2


def test_other_containers_of_pytorch_are_named(root):
    model = torch.nn.Linear(1, 1)
    dcp.save({"bias": model.bias}, checkpoint_id=root / "dcp", no_dist=True)
    with PackageExporter(root / "package") as exporter:
        exporter.extern("**")
        exporter.save_pickle("model", "data.pkl", model)
    torch.save(model.state_dict(), root / "m.pt")
    with zipfile.ZipFile(root / "m.pt") as archive:
        archive.extractall(root)
    for words, names in {
        "Open the folder": ["dcp/__0_0.distcp"],
        "torch.package": ["package"],
        "unzipped": ["m", "m/data.pkl"],
    }.items():
        for name in names:
            with pytest.raises(tensord.Error, match=words):
                open_(root / name)


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("module", [dill, cloudpickle])
def test_all_that_may_hold_a_tensor_is_served_or_skipped(root, module, protocol):
    nested = io.BytesIO()
    torch.save(torch.ones(2), nested)
    captured = torch.full((3,), 7.0)
    state = {
        "anchors": np.arange(6.0).reshape(2, 3).T,
        "closure": lambda x: x + captured,
        "keyed": {torch.full((2,), 5.0): 1},
        "nested": nested.getvalue(),
        "array": array.array("f", [1]),
        "saved": datetime.datetime(2020, 1, 1),
        "digest": bytes(32),
        "scalar": np.complex128(1),
    }
    torch.save(state, root / "m.pt", pickle_module=module, pickle_protocol=protocol)
    checkpoint = open_(root / "m.pt")
    assert checkpoint.get("anchors").tolist() == state["anchors"].tolist()
    others = [checkpoint.get(name).tolist() for name in checkpoint if name != "anchors"]
    assert sorted(others) == [[5, 5], [7, 7, 7]]
    assert set(checkpoint.skipped()) == {"nested", "array"}
