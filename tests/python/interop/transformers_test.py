"""tensord.transformers.from_pretrained against transformers' own."""

import shutil

import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

import tensord
from support import is_shared, run_worker
from tensord.transformers import from_pretrained

pytestmark = pytest.mark.filterwarnings("error::tensord.PrivateCopyWarning")

TOKENS = torch.tensor([[1, 5, 2, 7]])
TINY = {
    "vocab_size": 16,
    "hidden_size": 16,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
}


def save_model(model_class, config, folder, **options):
    torch.manual_seed(6)
    model_class.from_config(config).bfloat16().save_pretrained(folder, **options)
    return folder


def private_names(model):
    return [name for name, weight in model.named_parameters() if not is_shared(weight.data_ptr())]


def assert_same_weights(got, wanted):
    assert type(got) is type(wanted)
    torch.testing.assert_close(got.state_dict(), wanted.state_dict(), rtol=0, atol=0)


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
    assert daemon.client.stats()["decoded_bytes_total"] == size


@pytest.mark.parametrize("model_class", [AutoModelForCausalLM, transformers.LlamaForCausalLM])
def test_shards_ties_options_and_the_generation_config(daemon, root, model_class):
    config = transformers.LlamaConfig(**TINY, tie_word_embeddings=True)
    folder = save_model(AutoModelForCausalLM, config, root / "llama", max_shard_size="2KB")
    transformers.GenerationConfig(max_new_tokens=3, min_new_tokens=3).save_pretrained(folder)
    options = {"attn_implementation": "eager", "rms_norm_eps": 0.5}
    model = from_pretrained(model_class, folder, **options)
    plain = model_class.from_pretrained(folder, **options)
    assert_same_weights(model, plain)
    assert (model.dtype, model.training, private_names(model)) == (torch.bfloat16, False, [])
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.config.to_dict() == plain.config.to_dict()
    assert model.config._attn_implementation == "eager"
    assert model.generation_config == transformers.GenerationConfig.from_pretrained(folder)
    assert torch.equal(model.generate(TOKENS), plain.generate(TOKENS))


def test_the_daemon_knows_the_weights_by_another_name(daemon, root, tmp_path):
    folder = save_model(AutoModelForCausalLM, transformers.LlamaConfig(**TINY), root / "llama")
    shutil.copy(folder / "config.json", tmp_path)
    model = from_pretrained(transformers.AutoModel, tmp_path, checkpoint="llama", dtype="f32")
    assert_same_weights(model, transformers.AutoModel.from_pretrained(folder, dtype=torch.float32))
    assert private_names(model) == []
    with pytest.raises(ValueError, match="checkpoint="):
        from_pretrained(AutoModelForCausalLM, folder, variant="fp16")
    with pytest.raises(FileNotFoundError, match="hf download"):
        from_pretrained(AutoModelForCausalLM, "nobody/nothing", cache_dir=tmp_path)


def test_t5_keeps_some_modules_in_f32(daemon, root):
    config = transformers.T5Config(vocab_size=16, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    torch.manual_seed(7)
    AutoModelForSeq2SeqLM.from_config(config).save_pretrained(root / "t5")
    model = from_pretrained(AutoModelForSeq2SeqLM, root / "t5", dtype=torch.float16)
    plain = AutoModelForSeq2SeqLM.from_pretrained(root / "t5", dtype=torch.float16)
    assert_same_weights(model, plain)
    dense = model.encoder.block[0].layer[1].DenseReluDense
    assert (dense.wi.weight.dtype, dense.wo.weight.dtype) == (torch.float16, torch.float32)
    assert private_names(model) == []


def test_mixtrals_fused_experts_are_named(daemon, root):
    config = transformers.MixtralConfig(**TINY, num_local_experts=2)
    folder = save_model(AutoModelForCausalLM, config, root / "mixtral")
    with pytest.warns(tensord.PrivateCopyWarning, match="experts") as caught:
        model = from_pretrained(AutoModelForCausalLM, folder, dtype="f32")
    assert_same_weights(model, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    names = private_names(model)
    size = sum(model.get_parameter(name).nbytes for name in names)
    message = str(caught.pop(tensord.PrivateCopyWarning).message)
    assert f"{size:,} bytes" in message
    assert f": {', '.join(names)}. " in message

    # What the warning advises.
    model.save_pretrained(root / "fused", save_original_format=False)
    assert private_names(from_pretrained(AutoModelForCausalLM, root / "fused")) == []
