"""Other libraries' own calls under tensord.patch(), against the same calls without."""

import argparse
import copy
import os
import pickle
import shutil
import subprocess
import sys
import warnings

import diffusers
import peft
import pytest
import safetensors.torch
import timm
import torch
import transformers
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from transformers import AutoModelForCausalLM

import tensord
from support import Daemon, is_shared, run_worker
from tensord import _fallback, _torch_hooks
from tensord.torch import report
from tiny_models import (
    assert_same_model,
    private_names,
    save_adapter,
    save_llama,
    save_model,
    save_pipeline,
    tiny_config,
)

pytestmark = pytest.mark.filterwarnings("error::tensord.PrivateCopyWarning")

TOKENS = torch.tensor([[1, 5, 2, 7]])


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    monkeypatch.setattr(_fallback, "_warned_of", set())
    monkeypatch.setattr(_fallback, "_files", set())
    monkeypatch.setattr(_torch_hooks.loaded, "_is_fresh", False)


def both(load):
    with tensord.patch():
        patched = load()
    return patched, load()


def assert_shared(module, moved=()):
    found = report(module)
    assert found.private == {}
    assert sum(moved) < found.shared_bytes / 100


def test_a_pipeline_by_its_id(daemon, moved):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours, plain = both(lambda: transformers.pipeline("text-generation", name, dtype=torch.float32))
    options = {"max_new_tokens": 4, "do_sample": False}
    assert ours("One copy", **options) == plain("One copy", **options)
    assert_shared(ours.model, moved)
    assert report(plain.model).shared_bytes == 0
    assert [file.hub_id for file in daemon.client.files()] == [f"{name}/model.safetensors"]


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_experts_are_fused_by_the_daemon(daemon, root, moved, kind):
    folder = save_model(AutoModelForCausalLM, tiny_config(kind), root / kind, max_shard_size="5KB")
    ours, plain = both(lambda: AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    assert torch.equal(ours(TOKENS).logits, plain(TOKENS).logits)
    assert_shared(ours, moved)
    assert daemon.client.stats()["decoded_bytes_total"] <= report(ours).shared_bytes


def test_an_embedder_and_a_reranker_in_bf16(root, minilm, moved, monkeypatch):
    wanted = ["*.json", "vocab.txt", "model.safetensors"]
    reranker = snapshot_download("cross-encoder/ms-marco-MiniLM-L6-v2", allow_patterns=wanted)
    options = {"device": "cpu", "model_kwargs": {"dtype": torch.bfloat16}}
    with Daemon(root, minilm, reranker) as daemon:
        monkeypatch.setenv("TENSORD_ENDPOINT", daemon.endpoints["unix"])
        ours, plain = both(lambda: SentenceTransformer(str(minilm), **options))
        assert (ours.encode("One copy") == plain.encode("One copy")).all()
        assert_shared(ours, moved)
        ours, plain = both(lambda: CrossEncoder(reranker, **options))
        assert ours.predict([("One", "copy")]) == plain.predict([("One", "copy")])
        assert_shared(ours, moved)


@pytest.mark.parametrize(
    "options",
    [{"dtype": torch.bfloat16}, {"variant": "fp16"}, {"variant": "fp16", "dtype": torch.float32}],
    ids=str,
)
def test_a_diffusers_pipeline(daemon, root, moved, options):
    folder = save_pipeline(root / "pipeline")
    ours, plain = both(lambda: diffusers.DiffusionPipeline.from_pretrained(folder, **options))
    for part in ("unet", "vae", "text_encoder"):
        assert_same_model(getattr(ours, part), getattr(plain, part))
    assert_shared(torch.nn.ModuleList([ours.unet, ours.vae, ours.text_encoder]), moved)
    if options.get("dtype") == torch.float32:
        call = {"prompt": "a cat", "num_inference_steps": 1, "output_type": "pt"}
        images = [each(**call, generator=torch.manual_seed(1)).images for each in (ours, plain)]
        assert torch.equal(*images)


def test_peft_and_a_merge(daemon, root):
    adapter = save_adapter(save_llama(root / "llama"), root / "adapter")
    ours, plain = both(lambda: peft.AutoPeftModelForCausalLM.from_pretrained(adapter))
    assert torch.equal(ours(TOKENS).logits, plain(TOKENS).logits)
    assert_shared(ours)
    ours, plain = ours.merge_and_unload(), plain.merge_and_unload()
    assert "model.layers.0.mlp.up_proj.weight" in report(ours).private
    assert tensord.torch.share(ours).private_bytes == 0
    assert torch.equal(ours(TOKENS).logits, plain(TOKENS).logits)

    with tensord.patch():
        model = AutoModelForCausalLM.from_pretrained(root / "llama")
        model.load_adapter(str(adapter))
    assert_shared(model)


def test_timm(root, monkeypatch):
    name = "timm/resnet18.a1_in1k"
    folder = snapshot_download(name, allow_patterns=["config.json", "model.safetensors"])
    with Daemon(root, folder) as daemon:
        monkeypatch.setenv("TENSORD_ENDPOINT", daemon.endpoints["unix"])
        ours, plain = both(lambda: timm.create_model(f"hf-hub:{name}", pretrained=True).eval())
        image = torch.rand(1, 3, 64, 64)
        assert torch.equal(ours(image), plain(image))
        assert_shared(ours)
        assert daemon.client.stats()["decoded_bytes_total"] < 1.01 * report(ours).shared_bytes


def network():
    return torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.BatchNorm1d(64))


def save_both_ways(root):
    state = {
        name: t.bfloat16() if t.is_floating_point() else t
        for name, t in network().state_dict().items()
    }
    safetensors.torch.save_file(state, root / "model.safetensors")
    torch.save({"model": state, "epoch": 3}, root / "model.pt")
    torch.save(state, root / "legacy.pt", _use_new_zipfile_serialization=False)


READERS = {
    "load_file": lambda root: load_file(root / "model.safetensors"),
    "torch.load": lambda root: torch.load(root / "model.pt", "cpu")["model"],
    "legacy": lambda root: torch.load(str(root / "legacy.pt"), weights_only=False),
    "converted": lambda root: {
        name: t + 0 for name, t in torch.load(root / "model.pt", mmap=True)["model"].items()
    },
}


def script(read, root, **options):
    module = network()
    module.load_state_dict(read(root), **options)
    return module


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("reader", READERS)
def test_a_script_with_load_state_dict(daemon, root, moved, reader, assign):
    save_both_ways(root)
    ours, plain = both(lambda: script(READERS[reader], root, assign=assign))
    assert_same_model(ours, plain)
    assert_shared(ours)
    assert report(plain).shared_bytes == 0
    assert bool(moved) == (reader != "load_file")


def test_a_copy_is_spared_only_where_it_would_give_the_files_values(daemon, root, moved):
    save_both_ways(root)

    def halve_the_scale(module, state, *_):
        state["1.weight"].view(torch.int16).numpy()[:] -= 128  # PyTorch does not see this write.

    def load():
        module, state = network(), READERS["load_file"](root)
        module.register_load_state_dict_pre_hook(halve_the_scale)
        state["0.weight"].t_()
        state["0.bias"], state["1.running_mean"] = state["1.running_mean"], state["0.bias"]
        module.load_state_dict(state)
        return module

    ours, plain = both(load)
    assert_same_model(ours, plain)
    assert ours[1].weight[0] == 0.5
    assert report(ours).private_bytes == 0
    assert 64 * 64 * 4 in moved


def test_torch_load_keeps_its_meaning_and_its_safety(daemon, root):
    whole = torch.arange(12.0)
    saved = {"whole": whole, "view": whole[2::3], "options": argparse.Namespace(rate=1)}
    saved["itself"] = [saved]
    torch.save(saved, root / "objects.pt")
    with tensord.patch():
        with pytest.raises(pickle.UnpicklingError, match="weights_only"):
            torch.load(root / "objects.pt")
        with pytest.raises(FileNotFoundError):
            torch.load(root / "none.pt")
        assert torch.load(root / "objects.pt", "meta", weights_only=False)["view"].is_meta
        with (root / "objects.pt").open("rb") as file:
            got = torch.load(file, weights_only=False)
    assert got["options"] == saved["options"]
    assert is_shared(got["whole"].data_ptr())
    got["view"].zero_()
    assert got["whole"].tolist() == [0 if number % 3 == 2 else number for number in range(12)]


def test_load_state_dict_moves_nothing_that_a_program_could_notice(daemon, root):
    save_both_ways(root)
    module = network()
    outside = module[0].weight.detach()
    with tensord.patch():
        module.load_state_dict(READERS["load_file"](root))
        target = copy.deepcopy(module)
        target.load_state_dict(module.state_dict())
    assert outside.data_ptr() == module[0].weight.data_ptr()
    assert private_names(module) == ["0.weight"]
    assert report(target).shared_bytes == 0


def test_a_data_set_is_left_alone(daemon, root, monkeypatch):
    monkeypatch.setattr(_fallback, "MAX_FILES", 2)
    for number in range(4):
        torch.save(torch.tensor([number]), root / f"{number}.pt")
    with tensord.patch(), pytest.warns(tensord.PrivateCopyWarning, match="data set"):
        samples = [torch.load(root / f"{number}.pt") for number in range(4)]
    assert [is_shared(sample.data_ptr()) for sample in samples] == [True, True, False, False]


def load_everything(folder):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder / "pipeline", variant="fp16")
    return [
        AutoModelForCausalLM.from_pretrained(folder / "mixtral", dtype=torch.float32),
        pipeline.unet,
        *(script(read, folder) for read in READERS.values()),
    ]


@pytest.mark.parametrize(
    "cause", ["no daemon answers", "outside the daemon's roots", "the budget is", "is not the one"]
)
def test_without_the_daemons_help_all_loads_as_before_with_one_warning(
    root, tmp_path, monkeypatch, cause
):
    folder = tmp_path if "roots" in cause else root
    save_model(AutoModelForCausalLM, tiny_config("mixtral"), folder / "mixtral")
    save_pipeline(folder / "pipeline")
    save_both_ways(folder)
    if cause == "is not the one":  # As in a container that has its own files at those paths.
        monkeypatch.setattr(_fallback, "_is_here", lambda *_: False)
    with Daemon(root, "--cache-size", "1KiB" if "budget" in cause else "1GiB") as daemon:
        endpoint = f"unix:{root}/none" if "no daemon" in cause else daemon.endpoints["unix"]
        monkeypatch.setenv("TENSORD_ENDPOINT", endpoint)
        with warnings.catch_warnings(record=True, action="always") as caught:
            ours, plain = both(lambda: load_everything(folder))
    said = [str(each.message) for each in caught if each.category is tensord.PrivateCopyWarning]
    assert len(said) == 1, said
    assert cause in said[0]
    for got, wanted in zip(ours, plain, strict=True):
        assert_same_model(got, wanted)
        assert report(got).shared_bytes == 0


def test_another_file_at_the_same_path_is_noticed(daemon, root):
    save_both_ways(root)
    path, size, modified = daemon.client.open(root / "model.pt")._native.files()[0]
    assert _fallback._is_here(path, size, modified)
    os.utime(shutil.copy(path, root / "other.pt"), ns=(0, modified + 1))
    assert not _fallback._is_here(str(root / "other.pt"), size, modified)


def test_an_unknown_version_loads_as_before(daemon, root, monkeypatch):
    folder = save_llama(root / "llama")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "6.0.0")
    with pytest.warns(tensord.PrivateCopyWarning, match="transformers 6.0.0") as caught:
        ours, plain = both(lambda: AutoModelForCausalLM.from_pretrained(folder))
    assert len(caught) == 1
    assert_same_model(ours, plain)
    assert report(ours).shared_bytes == 0


def test_the_oldest_transformers_patched_before_its_import(daemon, root, tmp_path):
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--no-deps"]
    oldest = [
        "transformers==5.0.0",
        "huggingface_hub==1.3.4",
        "tokenizers==0.22.2",
        "httpx",
        "httpcore",
        "typer-slim<0.22",
    ]
    subprocess.run([*install, "--target", tmp_path, *oldest], check=True)
    for kind in ("llama", "mixtral"):
        save_model(AutoModelForCausalLM, tiny_config(kind), root / kind, max_shard_size="9KB")
    code = """
        import sys, warnings, tensord
        sys.path.insert(0, sys.argv[1])
        warnings.simplefilter("error", tensord.PrivateCopyWarning)
        for folder in sys.argv[2:]:
            with tensord.patch():
                import torch, transformers
                auto = transformers.AutoModelForCausalLM
                ours = auto.from_pretrained(folder, dtype=torch.float32)
            plain = auto.from_pretrained(folder, dtype=torch.float32)
            torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=0, atol=0)
            print(transformers.__version__, tensord.torch.report(ours).private_bytes)
    """
    assert (
        run_worker(code, tmp_path, root / "llama", root / "mixtral").split() == ["5.0.0", "0"] * 2
    )
