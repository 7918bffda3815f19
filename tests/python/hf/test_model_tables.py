"""A model's own config object gives its tables, in whichever transformers is installed."""

import pytest
import torch

import lastbit as lb
from small_models import build

SCALINGS = {
    "default": None,
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 2.0},
    "yarn": {"factor": 4.0, "original_max_position_embeddings": 8},
}


@pytest.mark.parametrize("kind", SCALINGS)
@pytest.mark.parametrize("family", ["llama", "gpt_neox", "qwen3_next"])
def test_the_config_of_a_model(family, kind):
    scaling = SCALINGS[kind] and {"rope_scaling": {"rope_type": kind} | SCALINGS[kind]}
    model = build(family, dtype=torch.float32, max_position_embeddings=32, **scaling or {})
    positions = torch.arange(40)[None]
    expected = model.base_model.rotary_emb(torch.empty(0), positions)
    # HF runs on the CPU here, whose cos, sin and pow are not a GPU's.
    tables = lb.rope_tables(model.config, positions)
    torch.testing.assert_close(tables, tuple(expected), rtol=0, atol=1e-5)
