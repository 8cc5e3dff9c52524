"""The C++ example on a real model."""

import subprocess

import pytest
from transformers import AutoModel, AutoTokenizer

from support import BIN


def test_the_encoder_equals_pytorch(daemon, minilm):
    tokens = AutoTokenizer.from_pretrained(minilm)("One copy for all.", return_tensors="pt")
    wanted = AutoModel.from_pretrained(minilm)(**tokens).last_hidden_state[0].mean(0)
    command = [BIN / "encoder", minilm, "12", *map(str, tokens.input_ids[0].tolist())]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=120).stdout
    assert list(map(float, output.split())) == pytest.approx(wanted.tolist(), abs=1e-4)
