"""Models of transformers' real architectures, small enough to build in a moment."""

import torch
import transformers

from support import is_shared

_SIZES = {
    32: "hidden_size d_model n_embd embed_dim embedding_size word_embed_proj_dim out_hidden_size "
    "mm_hidden_size text_hidden_size projection_dim vocab_size image_size",
    16: "intermediate_size moe_intermediate_size shared_expert_intermediate_size d_ff ffn_dim "
    "encoder_ffn_dim decoder_ffn_dim head_dim d_kv kv_lora_rank q_lora_rank v_head_dim patch_size",
    8: "qk_rope_head_dim qk_nope_head_dim",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_hidden_layers num_layers num_decoder_layers n_layer depth encoder_layers "
    "decoder_layers num_attention_heads num_key_value_heads num_heads n_head "
    "encoder_attention_heads decoder_attention_heads num_experts_per_tok moe_k",
    1: "first_k_dense_replace n_group topk_group pad_token_id bos_token_id eos_token_id",
}
_SMALL = {name: size for size, names in _SIZES.items() for name in names.split()}


def _shrunk(config):
    settings = {}
    for name, value in config.to_dict().items():
        if isinstance(getattr(config, name, None), transformers.PreTrainedConfig):
            inner = getattr(config, name)
            settings[name] = {"model_type": inner.model_type, **_shrunk(inner)}
        elif name in _SMALL and type(value) is int:
            settings[name] = _SMALL[name]
    return settings


def tiny_config(model_type, **changes):
    """A dict among the changes goes to the inner config of that name."""
    settings = _shrunk(transformers.AutoConfig.for_model(model_type))
    for name, value in changes.items():
        is_inner = isinstance(value, dict) and name in settings
        settings[name] = settings[name] | value if is_inner else value
    return transformers.AutoConfig.for_model(model_type, **settings)


def randomised(model):
    """Every floating tensor has values that bf16 would round, and that no initialiser gives."""
    generator = torch.Generator().manual_seed(6)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.normal_(0, 0.3, generator=generator)
    return model


def save_model(model_class, config, folder, **options):
    randomised(model_class.from_config(config)).bfloat16().save_pretrained(folder, **options)
    return folder


def save_llama(folder, **options):
    return save_model(transformers.AutoModelForCausalLM, tiny_config("llama"), folder, **options)


def save_pipeline(folder):
    """Stable Diffusion, with other weights under the variant "fp16" and its UNet in shards."""
    import diffusers

    words = [
        "<|startoftext|>",
        "<|endoftext|>",
        *(f"{c}{end}" for c in "acot" for end in ("", "</w>")),
    ]
    vocabulary = {word: number for number, word in enumerate(words)}
    blocks = {"block_out_channels": (8, 8), "norm_num_groups": 4, "layers_per_block": 1}
    for variant in (None, "fp16"):
        pipeline = diffusers.StableDiffusionPipeline(
            vae=diffusers.AutoencoderKL(
                down_block_types=["DownEncoderBlock2D"] * 2,
                up_block_types=["UpDecoderBlock2D"] * 2,
                **blocks,
            ),
            text_encoder=transformers.CLIPTextModel(tiny_config("clip_text_model")),
            tokenizer=transformers.CLIPTokenizer(vocabulary, [], model_max_length=8),
            unet=diffusers.UNet2DConditionModel(
                sample_size=8,
                down_block_types=["DownBlock2D", "CrossAttnDownBlock2D"],
                up_block_types=["CrossAttnUpBlock2D", "UpBlock2D"],
                cross_attention_dim=32,
                attention_head_dim=2,
                **blocks,
            ),
            scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
        )
        if variant:
            pipeline.to(torch.float16, silence_dtype_warnings=True)
        pipeline.save_pretrained(folder, variant=variant, max_shard_size=variant and "60KB")
    return folder


def save_adapter(model, folder):
    """A LoRA of every linear layer."""
    import peft

    lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    peft.get_peft_model(base, lora).save_pretrained(folder)
    return folder


def private_names(model):
    return [name for name, weight in model.named_parameters() if not is_shared(weight.data_ptr())]


def assert_same_model(got, wanted):
    """Equal to the bit, with the same ties and strides, and made of the same kinds of tensor."""

    def describe(model):
        first = {}
        return [
            (
                name,
                type(t),
                t.stride(),
                t.requires_grad,
                first.setdefault(id(t), name),
                sorted(vars(t)),
            )
            for name, t in model.state_dict(keep_vars=True).items()
            if isinstance(t, torch.Tensor)
        ]

    assert type(got) is type(wanted)
    assert describe(got) == describe(wanted)
    torch.testing.assert_close(got.state_dict(), wanted.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(
        dict(got.named_buffers()), dict(wanted.named_buffers()), rtol=0, atol=0
    )
