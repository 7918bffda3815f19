"""RoPE's tables against HF's: the frequencies on the CPU, the bits on a GPU."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hf_rotary
import lastbit as lb
from lastbit._ops.tables.call import rope_frequencies
from rope_configs import SPELLINGS, hard_positions, longrope, model

DTYPES = [torch.bfloat16, torch.float16, torch.float32]
SMALL = {"head_dim": 8, "rope_theta": 1e4}


@st.composite
def llama_configs(draw):
    pairs = draw(st.integers(2, 128))
    factor = {"factor": draw(st.floats(1, 64))}
    length = {"original_max_position_embeddings": draw(st.integers(256, 2**18))}
    bands = {"low_freq_factor": draw(st.floats(0.5, 1)), "high_freq_factor": draw(st.floats(4, 32))}
    ramp = {"beta_fast": draw(st.floats(2, 64)), "truncate": draw(st.booleans())}
    scalings = [
        {"type": "default"},
        {"type": "linear", **factor},
        {"type": "dynamic", **factor},
        {"type": "yarn", **factor, **length, **ramp},
        {"type": "yarn", **factor, **length, "mscale": draw(st.floats(0, 2)), "mscale_all_dim": 1},
        {"type": "llama3", **factor, **length, **bands},
        {"type": "proportional", **factor, "partial_rotary_factor": draw(st.floats(0, 1))},
        longrope("longrope", pairs, **length),
    ]
    theta = draw(st.floats(100, 1e8))
    return [model("llama", 2 * pairs, 1, 2**18, rope_theta=theta, rope_scaling=s) for s in scalings]


def correctly_rounded_pow(exponents, base):
    return torch.pow(float(np.float32(base)), exponents.double()).float()


@given(llama_configs())
def test_every_step_but_the_host_s_pow_has_hf_s_bits(configs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "__rpow__", correctly_rounded_pow)
        for config in configs:
            _, module = hf_rotary.build(config)
            frequencies, attention_factor = rope_frequencies(config)
            lb.assert_bit_equal(frequencies, hf_rotary.inv_freq(module).numpy())
            assert attention_factor == module.attention_scaling


@given(llama_configs())
def test_the_bound_without_the_model_s_inv_freq(configs):
    positions = hard_positions(SMALL, 2**18)
    for config in configs:
        _, module = hf_rotary.build(config)
        own = hf_rotary.inv_freq(module).numpy()
        unscaled = config["rope_theta"] ** -(np.arange(len(own)) / len(own))
        angles = abs(positions[..., None]) * unscaled
        bound = module.attention_scaling * (2**-20 * angles + 2**-21)
        ours, theirs = (
            np.array(lb.rope_tables(config, positions, inv_freq=f, layout="pair", seq_len=1))
            for f in (None, own)
        )
        assert (abs(ours - theirs) <= bound).all()


@pytest.mark.parametrize("name", [n for n in SPELLINGS if n.startswith(("dyn", "long", "phimoe"))])
def test_the_length_moves_the_frequencies_where_hf_s_do(name):
    config = SPELLINGS[name]
    limit = config["max_position_embeddings"] if name.startswith("dyn") else 4096
    for length in (limit, limit + 1, 3 * limit):
        _, module = hf_rotary.build(config)
        positions = torch.tensor([[0, 1, length - 1]])
        cos, sin = hf_rotary.tables(module, positions)
        tables = lb.rope_tables(config, positions)
        torch.testing.assert_close(
            [x[:, :2] for x in tables], [cos[:, :2], sin[:, :2]], rtol=2**-19, atol=2**-22
        )
        lb.assert_bit_equal(
            lb.rope_tables(config, positions[:, :2], seq_len=length)[1], tables[1][:, :2]
        )


def test_layouts_dtypes_and_kinds_of_positions_agree():
    positions = hard_positions(SMALL, 2**20)
    sin = lb.rope_tables(SMALL, positions, layout="pair")[1]
    lb.assert_bit_equal(lb.rope_tables(SMALL, positions)[1], np.tile(sin, 2))
    lb.assert_bit_equal(lb.rope_tables(SMALL, positions, layout="adjacent")[1], sin.repeat(2, -1))
    lb.assert_bit_equal(lb.rope_tables(SMALL, positions[1, ::-3], layout="pair")[1], sin[1, ::-3])
    lb.assert_bit_equal(lb.rope_tables(SMALL, positions.tolist(), layout="pair")[1], sin)
    for kind in (torch.int32, torch.float32, torch.float64):
        for dtype in DTYPES:
            _, got = lb.rope_tables(
                SMALL, torch.tensor(positions, dtype=kind), dtype, layout="pair"
            )
            lb.assert_bit_equal(got, torch.from_numpy(sin).to(dtype))


def test_text_alone_reduces_m_rope_to_plain_rope():
    config, positions = SPELLINGS["M-RoPE interleaved"], hard_positions(SMALL, 2**18)
    expected = lb.rope_tables(config, positions)[1]
    for axes in (1, 3):
        stacked = np.broadcast_to(positions, (axes, *positions.shape))
        lb.assert_bit_equal(lb.rope_tables(config, stacked)[1], expected)


def test_a_model_cast_to_bfloat16_keeps_its_rounded_frequencies():
    _, module = hf_rotary.build(SPELLINGS["default"])
    positions = torch.arange(500, 508)[None]
    expected = hf_rotary.tables(module.to(torch.bfloat16), positions)
    tables = lb.rope_tables(SPELLINGS["default"], positions, inv_freq=module.inv_freq)
    torch.testing.assert_close(tables, expected, rtol=0, atol=2**-21)


def test_no_tokens_and_positions_that_are_no_numbers():
    assert lb.rope_tables(SPELLINGS["dynamic"], torch.zeros(2, 0).long())[0].shape == (2, 0, 128)
    assert np.isnan(lb.rope_tables(SMALL, np.array([math.nan, math.inf]))).all()


BLOCKS = {**SMALL, "rope_scaling": {"mrope_section": [2, 1, 1]}}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"position_ids": 5}, TypeError, "position_ids: got int"),
        ({"position_ids": np.array(5)}, ValueError, r"position_ids: got shape \[\]"),
        ({"position_ids": np.zeros(2, bool)}, TypeError, "position_ids: got dtype bool"),
        ({"position_ids": np.zeros((3, 1, 2))}, ValueError, "the config has no M-RoPE"),
        ({"config": BLOCKS, "position_ids": np.zeros((4, 1, 2))}, ValueError, r"\[3, B, T\]"),
        (
            {"config": {**BLOCKS, "head_dim": 6}, "position_ids": np.zeros((3, 1, 2))},
            ValueError,
            r"mrope_section: got \[2, 1, 1\], wanted sizes that add up to the 3 pairs",
        ),
        ({"dtype": "float64"}, TypeError, "got float64"),
        ({"dtype": torch.int32}, TypeError, "dtype: got torch.int32"),
        ({"inv_freq": np.ones(8, "f4")}, ValueError, r"inv_freq: got shape \[8\], wanted \[4\]"),
        ({"inv_freq": np.ones(4, int)}, TypeError, "inv_freq: got int64"),
        ({"inv_freq": torch.ones(4, requires_grad=True)}, NotImplementedError, "inv_freq: got"),
        ({"layout": "lane"}, ValueError, "layout: got 'lane', wanted one of 'half'"),
        ({"seq_len": -1}, ValueError, "seq_len: got -1"),
        ({"layer_type": 0}, TypeError, "layer_type: got 0"),
    ],
)
def test_a_bad_argument_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        lb.rope_tables(**{"config": SMALL, "position_ids": [0, 1], **arguments})


@pytest.mark.gpu
@pytest.mark.parametrize("name", SPELLINGS)
def test_kernel_twin_and_hf_have_the_same_bits(name):
    config = SPELLINGS[name]
    for length in (2000, 2**18, 2**40):
        module = hf_rotary.build(config)[1].cuda()
        positions = torch.from_numpy(hard_positions(config, length, tokens=500)).cuda()
        for layer_type in hf_rotary.layer_types(module):
            for dtype in DTYPES:
                expected = hf_rotary.tables(module, positions, dtype, layer_type)
                own = hf_rotary.frequencies_used(module, layer_type)
                for at, inv_freq in (
                    (positions, own),
                    (positions, own.cpu()),
                    (positions.cpu(), own.cpu()),
                ):
                    tables = lb.rope_tables(
                        config, at, expected[0].dtype, inv_freq=inv_freq, layer_type=layer_type
                    )
                    assert tables[0].device == at.device
                    lb.assert_bit_equal(torch.stack(tables), torch.stack(expected))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name", ["dynamic", "dynamic, partial", "longrope", "longrope as yarn, partial"]
)
def test_frequencies_that_hf_makes_on_the_gpu(name):
    module = hf_rotary.build(SPELLINGS[name])[1].cuda()
    lengths = range(5000, 10**6, 4999)
    theirs = []
    for length in lengths:
        hf_rotary.tables(module, torch.tensor([[length - 1]], device="cuda"))
        theirs.append(module.inv_freq.cpu().numpy())
    ours = [rope_frequencies(SPELLINGS[name], seq_len=length)[0] for length in lengths]
    lb.assert_bit_equal(np.array(ours), np.array(theirs))


@pytest.mark.gpu
def test_with_seq_len_a_call_can_be_captured_in_a_graph():
    config = SPELLINGS["longrope"]
    positions = torch.zeros(2, 300, dtype=torch.int64, device="cuda")
    lb.rope_tables(config, positions)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tables = lb.rope_tables(config, positions.T, "bfloat16", seq_len=10**5)
    positions.random_(10**5)
    graph.replay()
    expected = lb.rope_tables(config, positions.T.cpu(), "bfloat16", seq_len=10**5)
    lb.assert_bit_equal(torch.stack(tables), torch.stack(expected))
    assert lb.rope_tables(config, positions[:, :0])[0].shape == (2, 0, 96)
