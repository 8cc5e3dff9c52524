"""tensord.transformers.from_pretrained against transformers' own."""

import concurrent.futures
import json
import shutil
import threading

import gguf
import huggingface_hub.file_download
import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

import tensord
from support import run_worker
from tensord.transformers import from_pretrained
from tiny_models import (
    assert_same_model,
    private_names,
    randomised,
    save_llama,
    save_model,
    tiny_config,
)

pytestmark = pytest.mark.filterwarnings("error::tensord.PrivateCopyWarning")

TOKENS = torch.tensor([[1, 5, 2, 7]])


def load_both(model_class, name, **options):
    """tensord's model, which must equal the plain loader's."""
    model = from_pretrained(model_class, name, **options)
    assert_same_model(model, model_class.from_pretrained(name, **options))
    return model


def pickle_weights(folder, shards=1, scale=1):
    """Adds the older format's files to a saved model."""
    weights = [(name, scale * t) for name, t in load_file(folder / "model.safetensors").items()]
    if shards == 1:
        return torch.save(dict(weights), folder / "pytorch_model.bin")
    files = {}
    for shard in range(shards):
        file = f"pytorch_model-{shard + 1:05}-of-{shards:05}.bin"
        torch.save(dict(weights[shard::shards]), folder / file)
        files |= dict.fromkeys(dict(weights[shard::shards]), file)
    index = {"metadata": {}, "weight_map": files}
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps(index))


def forget_dtype(folder):
    config = json.loads((folder / "config.json").read_text())
    del config["dtype"]
    (folder / "config.json").write_text(json.dumps(config))


def test_four_workers_share_a_real_model(daemon, smollm, root):
    code = """
        import multiprocessing, re, sys, torch, tensord.transformers
        from transformers import AutoModelForCausalLM, LlamaForCausalLM

        def private_bytes():
            return 1024 * int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1])

        def work(rank):
            before = private_bytes()
            model = tensord.transformers.from_pretrained(
                AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32
            )
            with torch.no_grad():
                torch.save(model(torch.tensor([[1, 5, 2, 7]])).logits, f"{sys.argv[1]}/{rank}.pt")
            all_loaded.wait(200)
            return private_bytes() - before

        # The fork saves three slow imports. Each worker connects and loads by itself.
        torch.set_num_threads(1)
        context = multiprocessing.get_context("fork")
        all_loaded = context.Barrier(4)
        with context.Pool(4) as pool:
            print(*pool.map(work, range(4)))
    """
    private = [int(size) for size in run_worker(code, root).split()]

    plain = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # The order of a sum depends on it.
    with torch.no_grad():
        wanted = plain(TOKENS).logits
    torch.set_num_threads(threads)
    for rank in range(4):
        assert torch.equal(torch.load(root / f"{rank}.pt"), wanted)
    size = sum(parameter.nbytes for parameter in plain.parameters())
    print(f"weights: {size:,} bytes; private to each worker: {private}")
    assert max(private) < size / 10
    assert daemon.client.stats()["decoded_bytes_total"] - size in range(1024)  # And a buffer.


@pytest.mark.parametrize("model_class", [AutoModelForCausalLM, transformers.LlamaForCausalLM])
def test_shards_ties_options_and_the_generation_config(daemon, root, model_class):
    config = tiny_config("llama", tie_word_embeddings=True)
    folder = save_model(AutoModelForCausalLM, config, root / "llama", max_shard_size="2KB")
    transformers.GenerationConfig(max_new_tokens=3, min_new_tokens=3).save_pretrained(folder)
    options = {"attn_implementation": "eager", "rms_norm_eps": 0.5}
    model = from_pretrained(model_class, folder, **options)
    plain = model_class.from_pretrained(folder, **options)
    assert_same_model(model, plain)
    assert (model.dtype, model.training, private_names(model)) == (torch.bfloat16, False, [])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.config.to_dict() == plain.config.to_dict()
    assert model.config._attn_implementation == "eager"
    assert model.generation_config == plain.generation_config
    assert model.generation_config.max_new_tokens == 3
    assert torch.equal(model.generate(TOKENS), plain.generate(TOKENS))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"dtype": None},
        {"dtype": "half"},
        {"dtype": {"": "float32"}},
        {"torch_dtype": torch.float32},
        {"torch_dtype": "auto"},
        {"use_safetensors": False, "weights_only": False},
        {"use_safetensors": True, "disable_mmap": True},
        {"variant": "sharded"},
        {"subfolder": "inner"},
        {"device_map": "cpu"},
        {"device_map": "auto", "low_cpu_mem_usage": True},
    ],
    ids=str,
)
def test_options_mean_what_they_mean_to_transformers(daemon, root, options):
    folder = save_llama(root / "llama")
    pickle_weights(folder, scale=2)
    other = AutoModelForCausalLM.from_config(tiny_config("llama"))
    other.save_pretrained(root / "variant", variant="sharded", max_shard_size="9KB")
    for file in (root / "variant").glob("model*"):
        shutil.copy(file, folder)
    other.save_pretrained(folder / "inner")
    forget_dtype(folder)
    assert private_names(load_both(AutoModelForCausalLM, folder, **options)) == []


@pytest.mark.parametrize("dtype", ["f16", np.float16, np.dtype("float16")])
def test_tensords_own_spellings_of_a_dtype(daemon, root, dtype):
    model = from_pretrained(AutoModel, save_llama(root / "llama"), torch_dtype=dtype)
    assert (model.dtype, private_names(model)) == (torch.float16, [])


def test_what_the_daemon_cannot_make_is_shared_by_content_or_named(daemon, root):
    folder = save_llama(root / "llama")
    assert private_names(load_both(AutoModel, folder, dtype=torch.float64)) == []
    with pytest.warns(tensord.PrivateCopyWarning, match="embed_tokens.*local socket"):
        from_pretrained(AutoModel, folder, dtype=torch.float64, client=daemon.connect("grpc"))


def test_pickled_shards_are_one_checkpoint(daemon, root):
    pickle_weights(folder := save_llama(root / "llama"), shards=3)
    (folder / "model.safetensors").unlink()
    model = load_both(AutoModelForCausalLM, folder, dtype=torch.float32)
    assert private_names(model) == []
    assert [file.tensors for file in daemon.client.files()] == [len(model.state_dict())]

    (folder / "pytorch_model.bin.index.json").unlink()
    with pytest.raises(tensord.CheckpointNotFoundError, match=r"no file named.*checkpoint="):
        from_pretrained(AutoModelForCausalLM, folder)


def test_revisions_in_the_cache(daemon, root):
    repository = root / "hub" / "models--someone--llama"
    (repository / "refs").mkdir(parents=True)
    for revision, commit, width in [("main", "a" * 40, 16), ("wide", "b" * 40, 24)]:
        (repository / "refs" / revision).write_text(commit)
        config = tiny_config("llama", intermediate_size=width)
        save_model(AutoModel, config, repository / "snapshots" / commit, max_shard_size="9KB")
    where = {"cache_dir": root / "hub", "local_files_only": True}
    model = load_both(AutoModel, "someone/llama", revision="wide", **where)
    assert (model.config.intermediate_size, private_names(model)) == (24, [])
    with pytest.raises(FileNotFoundError, match="hf download"):
        from_pretrained(AutoModel, "nobody/nothing", cache_dir=root / "hub")
    with pytest.raises(ValueError, match="nothing is downloaded"):
        from_pretrained(AutoModel, "someone/llama", force_download=True)


def test_the_hub_is_asked_for_no_adapter_and_no_conversion(daemon, root, monkeypatch):
    repository = root / "models--someone--llama"
    pickle_weights(folder := save_llama(repository / "snapshots" / ("a" * 40)))
    (folder / "model.safetensors").unlink()
    asked = []
    monkeypatch.setattr(
        huggingface_hub.file_download, "get_hf_file_metadata", lambda **call: asked.append(call)
    )
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    monkeypatch.setattr(transformers.modeling_utils, "Thread", lambda **call: asked.append(call))
    model = from_pretrained(AutoModel, "someone/llama", revision="a" * 40, cache_dir=root)
    assert (asked, private_names(model)) == ([], [])


def test_renamed_keys_and_the_loading_report(daemon, root):
    folder = save_llama(root / "llama")
    weights = load_file(folder / "model.safetensors")
    weights = {name.replace("model.", "trunk."): tensor for name, tensor in weights.items()}
    weights["surplus"] = weights.pop("lm_head.weight")
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(tensord.InvalidArgumentError, match=r"no weight of Llama.*trunk\.embed"):
        from_pretrained(AutoModelForCausalLM, folder)

    options = {"key_mapping": {"^trunk": "model"}, "output_loading_info": True}
    options |= {"vocab_size": 40, "ignore_mismatched_sizes": True}
    torch.manual_seed(1)
    model, report = from_pretrained(AutoModelForCausalLM, folder, **options)
    torch.manual_seed(1)
    plain, plain_report = AutoModelForCausalLM.from_pretrained(folder, **options)
    assert_same_model(model, plain)
    assert report == plain_report
    assert private_names(model) == ["model.embed_tokens.weight", "lm_head.weight"]


def test_weights_on_disk(daemon, root):
    folder = save_llama(root / "llama")
    options = {"device_map": {"model": "cpu", "lm_head": "disk"}, "offload_folder": root / "spill"}
    wanted = AutoModelForCausalLM.from_pretrained(folder)(TOKENS).logits
    for checkpoint in (None, "llama"):
        model = from_pretrained(AutoModelForCausalLM, folder, checkpoint=checkpoint, **options)
        assert torch.equal(model(TOKENS).logits, wanted)


@pytest.mark.parametrize("place", ["llama", "adapter"])
def test_an_adapter_beside_its_model_or_alone(daemon, root, place):
    base = AutoModelForCausalLM.from_pretrained(save_llama(root / "llama"))
    without = base(TOKENS).logits
    lora = peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    peft.get_peft_model(base, lora).save_pretrained(root / place)
    model = load_both(AutoModelForCausalLM, root / place)
    assert private_names(model) == []
    assert not torch.equal(model(TOKENS).logits, without)

    named = from_pretrained(AutoModelForCausalLM, root / place, checkpoint="llama")
    assert_same_model(named, model)
    assert private_names(named) == []


def test_a_quantisation_config_inside_the_text_config(daemon, root):
    model_class = transformers.AutoModelForImageTextToText
    folder = save_model(model_class, tiny_config("llava"), root / "llava")
    weights = load_file(folder / "model.safetensors")
    for name in [name for name in weights if "language_model" in name and "mlp" in name]:
        weights[name] = weights[name].to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 0.3)
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    scheme = {"quant_method": "fp8", "weight_block_size": [16, 16], "dequantize": True}
    config["text_config"]["quantization_config"] = scheme
    (folder / "config.json").write_text(json.dumps(config))
    model = load_both(model_class, folder)
    assert private_names(model) == []
    codes = weights["language_model.model.layers.0.mlp.up_proj.weight"].float()
    weight = model.model.language_model.layers[0].mlp.up_proj.weight
    torch.testing.assert_close(weight.float(), 0.3 * codes, rtol=0.02, atol=0)


def test_the_weights_are_only_on_the_daemons_host(client, root, tmp_path):
    folder = save_llama(root / "llama", max_shard_size="9KB")
    forget_dtype(folder)
    shutil.copy(folder / "config.json", tmp_path)
    for checkpoint in (folder, client.open(folder)):
        model = from_pretrained(AutoModel, tmp_path, checkpoint=checkpoint, client=client)
        assert_same_model(model, AutoModel.from_pretrained(folder))
    with pytest.raises(ValueError, match="both choose the weights"):
        from_pretrained(AutoModel, tmp_path, checkpoint=client.open(folder), variant="fp16")

    other = AutoModel.from_config(tiny_config("llama"))
    other.save_pretrained(root / "both")
    other.half().save_pretrained(root / "both", variant="fp16")
    options = {"checkpoint": root / "both", "variant": "fp16", "client": client}
    assert from_pretrained(AutoModel, tmp_path, **options).dtype == torch.float16


def test_a_checkpoint_of_another_format(daemon, root):
    model = randomised(AutoModel.from_config(tiny_config("llama", intermediate_size=32)))
    model.config.save_pretrained(root)
    writer, kind = gguf.GGUFWriter(root / "q8.gguf", "llama"), gguf.GGMLQuantizationType.Q8_0
    for name, tensor in model.state_dict().items():
        blocks = gguf.quantize(tensor.numpy(), kind)
        writer.add_tensor(name, blocks, raw_dtype=kind)
        tensor.copy_(torch.from_numpy(gguf.dequantize(blocks, kind)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    got = from_pretrained(AutoModel, root, checkpoint="q8.gguf", dtype="bf16")
    torch.testing.assert_close(got.state_dict(), model.bfloat16().state_dict(), rtol=0, atol=0)
    assert private_names(got) == []


def test_a_skipped_weight_matters_only_if_it_is_needed(daemon, root):
    folder = save_llama(root / "llama")
    weights = load_file(folder / "model.safetensors")
    weights["lm_head.weight"] = weights["lm_head.weight"].to_sparse()
    torch.save(weights, root / "sparse.pt")
    with pytest.raises(tensord.UnsupportedError, match=r'"lm_head\.weight" is needed.*parse'):
        from_pretrained(AutoModelForCausalLM, folder, checkpoint="sparse.pt")
    assert private_names(from_pretrained(AutoModel, folder, checkpoint="sparse.pt")) == []
    tied = from_pretrained(
        AutoModelForCausalLM, folder, checkpoint="sparse.pt", tie_word_embeddings=True
    )
    assert tied.lm_head.weight is tied.model.embed_tokens.weight


def test_an_index_with_a_stale_entry(daemon, root):
    config = tiny_config("llama", tie_word_embeddings=True)
    folder = save_model(AutoModelForCausalLM, config, root / "llama", max_shard_size="9KB")
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    files = index["weight_map"]
    files["lm_head.weight"] = files["dropped.weight"] = files["model.norm.weight"]
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert private_names(load_both(AutoModelForCausalLM, folder)) == []


def test_the_daemons_error_survives_a_conversion(daemon, root):
    folder = save_model(AutoModel, tiny_config("mixtral"), root / "mixtral")
    checkpoint = daemon.client.open(folder)
    with (folder / "model.safetensors").open("ab") as file:
        file.write(b" ")
    with pytest.raises(tensord.ChangedError):
        from_pretrained(AutoModel, folder, checkpoint=checkpoint, dtype="f32")


def test_threads_keep_to_their_own_loads(daemon, root):
    config = tiny_config("llama", tie_word_embeddings=True)
    folder = save_model(AutoModelForCausalLM, config, root / "llama")
    dtypes = [torch.float32, torch.bfloat16, torch.float16] * 2
    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        models = pool.map(lambda d: from_pretrained(AutoModelForCausalLM, folder, dtype=d), dtypes)
    for model, dtype in zip(models, dtypes, strict=True):
        assert_same_model(model, AutoModelForCausalLM.from_pretrained(folder, dtype=dtype))

    plain = []

    class Interrupted(transformers.LlamaModel):
        def eval(self):
            other = threading.Thread(target=lambda: plain.append(AutoModel.from_pretrained(folder)))
            other.start()
            other.join()
            return super().eval()

    assert private_names(from_pretrained(Interrupted, folder)) == []
    assert len(private_names(plain[0])) == len(list(plain[0].parameters()))


def test_t5_keeps_some_modules_in_f32(daemon, root):
    config = transformers.T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    torch.manual_seed(7)
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained(root / "t5")
    model = from_pretrained(AutoModelForSeq2SeqLM, root / "t5", dtype=torch.float16)
    plain = AutoModelForSeq2SeqLM.from_pretrained(root / "t5", dtype=torch.float16)
    assert_same_model(model, plain)
    dense = model.encoder.block[0].layer[1].DenseReluDense
    assert (dense.wi.weight.dtype, dense.wo.weight.dtype) == (torch.float16, torch.float32)
    assert private_names(model) == []
