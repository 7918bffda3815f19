"""The twin against what real HF made on a GPU, as scripts/record_rope_tables.py recorded it."""

import json
from pathlib import Path

import numpy as np
import pytest

import lastbit as lb
from lastbit._ops.tables.call import rope_frequencies
from rope_configs import SPELLINGS, digest, hard_positions

RECORDING = json.loads((Path(__file__).parents[2] / "recorded" / "rope_tables.json").read_bytes())
CASES = {case["config"]: case for case in RECORDING["cases"]}


def recorded_frequencies(name):
    return np.frombuffer(bytes.fromhex(CASES[name]["inv_freq"]), "<f4")


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", CASES)
def test_tables_have_the_recorded_bits(name, dtype):
    assert RECORDING["version"] == 1
    case, config = CASES[name], SPELLINGS[name]
    positions = hard_positions(config, case["length"], case["tokens"])
    tables = lb.rope_tables(
        config, positions, dtype, inv_freq=recorded_frequencies(name), layer_type=case["layer_type"]
    )
    assert digest(np.stack(tables)) == case["sha256"][dtype]


@pytest.mark.parametrize("name", ["dynamic, partial", "longrope"])
def test_frequencies_that_hf_made_on_the_gpu(name):
    frequencies, _ = rope_frequencies(SPELLINGS[name], seq_len=CASES[name]["length"])
    lb.assert_bit_equal(frequencies, recorded_frequencies(name))
