"""Writes a tiny BERT in bf16, and the example's arguments followed by PyTorch's output for them."""

from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import BertConfig, BertModel

HERE = Path(__file__).parent
HEADS = 2
TOKENS = [1, 15, 4, 4, 9]

torch.manual_seed(0)
config = BertConfig(
    vocab_size=16,
    hidden_size=8,
    num_hidden_layers=2,
    num_attention_heads=HEADS,
    intermediate_size=12,
    max_position_embeddings=6,
)
model = BertModel(config, add_pooling_layer=False).eval()
for parameter in model.parameters():
    torch.nn.init.normal_(parameter, std=0.7)
save_file(model.bfloat16().state_dict(), HERE / "bert.safetensors")

mean = model.float()(torch.tensor([TOKENS])).last_hidden_state[0].mean(0)
lines = [" ".join(map(str, [HEADS, *TOKENS])), *(f"{value:.6f}" for value in mean.tolist())]
(HERE / "expected.txt").write_text("\n".join(lines) + "\n")
