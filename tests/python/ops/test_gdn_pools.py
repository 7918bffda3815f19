"""Decode as servers call it. Each form is held to plain calls, whose bits are eager's."""

import pytest
import torch

import lastbit as lb
from lastbit import cases

TOKEN_ARRAYS = ("q", "k", "v", "g", "beta")
RULES = [lb.chunk_gated_delta_rule, lb.recurrent_gated_delta_rule]
FORMATS = [
    ("vk", torch.float32),
    ("kv", torch.bfloat16),
    ("vk", torch.bfloat16),
    ("vk", torch.float16),
    ("kv", torch.float32),
]


def make(device="cpu", slots=9, **keywords):
    """The tokens, and a pool as [slots, Hv, K, V] in FP32."""
    case = cases.to_torch(cases.gated_delta_rule(**keywords), device)
    del case["initial_state"]
    shape = (slots, case["v"].shape[2], case["q"].shape[3], case["v"].shape[3])
    return case, torch.from_numpy(cases.random(shape, scale=0.25)).to(device)


def declared(states, layout, dtype):
    pool = (states.mT if layout == "vk" else states).to(dtype).contiguous().clone()
    options = {"inplace_state": True, "state_layout": layout, "state_dtype": dtype}
    return options | {"initial_state": pool}


def as_kv(keywords):
    pool = keywords["initial_state"]
    return pool.mT if keywords["state_layout"] == "vk" else pool


def part(case, *index):
    return case | {name: case[name][index] for name in TOKEN_ARRAYS}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(("layout", "dtype"), FORMATS)
@pytest.mark.parametrize(("tokens", "sizes"), [(1, (128, 128)), (40, (96, 64)), (2, (256, 192))])
def test_a_pools_format_changes_nothing_but_the_stored_rounding(
    rule, layout, dtype, tokens, sizes, device
):
    case, states = make(device, batch=3, tokens=tokens, key_size=sizes[0], value_size=sizes[1])
    pool = declared(states, layout, dtype)
    expected = states.to(dtype)
    out, final = rule(**case, initial_state=expected[[5, 0, 2]].float(), output_final_state=True)
    out[1] = 0
    expected[[5, 2]] = final[[0, 2]].to(dtype)
    got, returned = rule(**case, **pool, state_indices=[5, 0, 2], padding_slot=0)
    assert returned is pool["initial_state"]
    lb.assert_bit_equal((got, as_kv(pool)), (out, expected))


@pytest.mark.parametrize(("layout", "dtype"), FORMATS)
@pytest.mark.parametrize(("key_size", "channel_gates"), [(128, False), (64, True), (256, False)])
def test_speculation_gives_the_bits_of_one_token_at_a_time(
    layout, dtype, key_size, channel_gates, device
):
    """Packed sequences of 3, 2, 0 and 1 tokens, the last of them padding."""
    case, states = make(device, 12, tokens=6, key_size=key_size, channel_gates=channel_gates)
    case["profile"] = "invariant-1"
    offsets, accepted = [0, 3, 5, 5, 6], [2, 3, 1, 1]
    slots = [[7, 1, 4], [-1, 3, 9], [2, 5, 6], [-1, -1, -1]]
    expected = states.to(dtype).clone()
    out = torch.zeros_like(case["v"])
    for n in range(2):
        state = expected[slots[n][accepted[n] - 1]][None].clone()
        for t, slot in zip(range(offsets[n], offsets[n + 1]), slots[n], strict=False):
            out[:, t : t + 1], state = lb.recurrent_gated_delta_rule(
                **part(case, slice(None), slice(t, t + 1)),
                initial_state=state.float(),
                output_final_state=True,
            )
            state = state.to(dtype)
            if slot >= 0:
                expected[slot] = state[0]
    pool = declared(states, layout, dtype)
    got, _ = lb.gated_delta_rule(
        **case, **pool, cu_seqlens=offsets, state_indices=slots, accepted_tokens=accepted
    )
    lb.assert_bit_equal((got, as_kv(pool)), (out, expected))


def test_speculation_starts_from_the_first_slot_by_default(device):
    case, states = make(device, batch=2, tokens=3)
    out, final = lb.recurrent_gated_delta_rule(
        **case, initial_state=states[[4, 1]], output_final_state=True
    )
    got, pool = lb.recurrent_gated_delta_rule(
        **case, initial_state=states, inplace_state=True, state_indices=[[4, 5, 6], [1, 2, 3]]
    )
    lb.assert_bit_equal((got, pool[[6, 3]]), (out, final))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("slots", "accepted"), [([1, 2, 3], 0), ([1, 2, 3], 4), ([1, 2, 9], 1), ([1, 2], 1)]
)
def test_on_a_gpu_bad_speculation_gives_nan_and_touches_no_slot(slots, accepted):
    case, states = make("cuda", tokens=3)
    out, pool = lb.recurrent_gated_delta_rule(
        **case,
        **declared(states, "kv", torch.float32),
        cu_seqlens=[0, 3],
        state_indices=[slots],
        accepted_tokens=[accepted],
    )
    assert out.isnan().all()
    lb.assert_bit_equal(pool, states)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"state_layout": "vk"}, ValueError, "initial_state: got shape .* V, K"),
        ({"state_layout": "rows"}, ValueError, "state_layout: got 'rows'"),
        ({"state_dtype": "bfloat16"}, TypeError, "initial_state: got float32, wanted bfloat16"),
        ({"state_indices": None, "padding_slot": 0}, ValueError, "state_indices: got nothing"),
        ({"accepted_tokens": [1]}, ValueError, "accepted_tokens: got an array"),
        ({"state_indices": [[1, 2]]}, ValueError, "state_indices: got shape .* and token"),
        ({"state_indices": [[1, 2]], "cu_seqlens": [0, 3]}, ValueError, "each of its 3 tokens"),
        ({"state_indices": [[1, 2, 1]]}, ValueError, "got slot 1 twice"),
        ({"state_indices": [[1, 2, 9]]}, ValueError, "less than the pool's 9"),
        ({"state_indices": [[1, 2, 3]], "accepted_tokens": [0]}, ValueError, "wanted 1 to 3"),
        ({"state_indices": [[1, 2, 3]], "accepted_tokens": [4]}, ValueError, "wanted 1 to 3"),
    ],
)
def test_a_bad_pool_is_refused_and_left_as_it_was(change, error, message):
    case, states = make(tokens=3, key_size=64, value_size=128)
    pool = declared(states, "kv", torch.float32) | {"state_indices": [1]}
    with pytest.raises(error, match=message):
        lb.recurrent_gated_delta_rule(**case, **pool | change)
    lb.assert_bit_equal(pool["initial_state"], states)


def test_the_chunked_rule_has_no_state_after_each_token():
    case, states = make(tokens=2)
    with pytest.raises(ValueError, match="no state after each token"):
        lb.chunk_gated_delta_rule(
            **case, initial_state=states, inplace_state=True, state_indices=[[1, 2]]
        )


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::lastbit.ParityWarning")
@pytest.mark.parametrize("tokens", [15, 16, 17, 32, 33, 200])
@pytest.mark.parametrize(
    ("key_size", "dtype"), [(128, "bfloat16"), (64, "float16"), (130, "float32")]
)
def test_long_sequences_have_the_twins_bits_on_each_side_of_a_stage(tokens, key_size, dtype):
    keywords = {"tokens": tokens, "key_size": key_size, "dtype": dtype, "heads": 4, "key_heads": 2}
    case = cases.gated_delta_rule(**keywords, with_state=True)
    lb.assert_bit_equal(
        lb.recurrent_gated_delta_rule(**cases.to_torch(case, "cuda"), output_final_state=True),
        lb.recurrent_gated_delta_rule(**case, output_final_state=True),
    )
