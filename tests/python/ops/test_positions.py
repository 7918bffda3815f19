"""RoPE from positions has the bits of `rope` of `rope_tables`, which have tests of their own."""

import pytest
import torch

import lastbit as lb
from lastbit import cases

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}


def make(device="cpu", **keywords):
    sizes = {"batch": 2, "tokens": 5, "key_heads": 2}
    return cases.to_torch(cases.rope_positions(**sizes | keywords), device)


def in_two_steps(q, k, position_ids, config, inv_freq=None, table="pair", **recipe):
    dtype = q.dtype if recipe.get("rounding", "step") == "step" else torch.float32
    tables = lb.rope_tables(config, position_ids, dtype, inv_freq=inv_freq, layout="pair")
    return lb.rope(q, k, *tables, table=table, **recipe)


def both_passes(function, case, **recipe):
    leaves = {name: case[name].clone().requires_grad_() for name in "qk"}
    results = function(**case | leaves, **recipe)
    return *results, *torch.autograd.grad(results, list(leaves.values()), [case["q"], case["k"]])


@pytest.mark.parametrize("mrope", [False, True])
@pytest.mark.parametrize(
    "recipe",
    [
        {},
        {"rotated": "back", "negate_sin": True, "grad_zeros": "positive"},
        {"pairing": "adjacent", "rounding": "wide", "backward": "step"},
        {"pairing": "adjacent_to_half", "rotated": "back", "negate_sin": True},
        {"table": "doubled", "rounding": "fma", "round_tables": True, "grad_zeros": "keep"},
    ],
)
def test_each_recipe_with_its_gradients(recipe, mrope, device):
    case = make(device, mrope=mrope)
    expected = both_passes(in_two_steps, case, **recipe)
    lb.assert_bit_equal(both_passes(lb.rope_positions, case, **recipe), expected)


@pytest.mark.parametrize("heads", [1, 7, 70])
@pytest.mark.parametrize("head_size", [64, 192])
def test_heads_that_fill_part_of_a_block_or_several(heads, head_size, device):
    case = make(device, heads=heads, key_heads=1, head_size=head_size)
    lb.assert_bit_equal(lb.rope_positions(**case), in_two_steps(**case))
    lb.assert_bit_equal(lb.rope_positions(**case | {"k": None})[0], in_two_steps(**case)[0])


def test_a_scaled_config_and_positions_that_all_rows_share(device):
    case = make(device, dtype="float16") | {"inv_freq": None}
    case["config"]["rope_parameters"] |= YARN
    for positions in (case["position_ids"][:1], case["position_ids"][0]):
        shared = case | {"position_ids": positions}
        expected = in_two_steps(**case | {"position_ids": case["position_ids"][:1]})
        unsqueeze_dim = positions.ndim - 1
        lb.assert_bit_equal(lb.rope_positions(**shared, unsqueeze_dim=unsqueeze_dim), expected)


def test_under_the_compiler(device):
    case = make(device)
    torch.compiler.reset()
    compiled = torch.compile(lb.rope_positions, backend="aot_eager")
    lb.assert_bit_equal(both_passes(compiled, case), both_passes(lb.rope_positions, case))


@pytest.mark.parametrize("mrope", [False, True])
def test_a_config_that_was_read_before_keeps_one_graph(mrope, device):
    case = make(device, mrope=mrope) | {"inv_freq": None}
    torch.compiler.reset()
    compiled = torch.compile(lb.rope_positions, backend="aot_eager", fullgraph=True)
    tables = torch.compile(lb.rope_tables, backend="aot_eager", fullgraph=True)
    for change in ({}, YARN, {"rope_theta": 500.0}):
        case["config"]["rope_parameters"] |= change
        read, positions = lb.rope_config(case["config"]), case["position_ids"]
        lb.assert_bit_equal(compiled(**case | {"config": read}), lb.rope_positions(**case))
        lb.assert_bit_equal(tables(read, positions), lb.rope_tables(case["config"], positions))


def test_a_config_that_is_read_before_takes_its_length_then():
    case = make() | {"inv_freq": None}
    case["config"] |= {"max_position_embeddings": 64}
    case["config"]["rope_parameters"] |= {"rope_type": "dynamic", "factor": 2.0}
    with pytest.raises(ValueError, match="seq_len: got None, wanted the length that dynamic"):
        lb.rope_config(case["config"])
    read = case | {"config": lb.rope_config(case["config"], seq_len=999)}
    lb.assert_bit_equal(lb.rope_positions(**read), lb.rope_positions(**case, seq_len=999))
    with pytest.raises(ValueError, match="seq_len: got 5, wanted None"):
        lb.rope_positions(**read, seq_len=5)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda c: {"position_ids": c["position_ids"][:, :3]}, ValueError, "positions: got shape"),
        (lambda c: {"q": c["q"][..., :32]}, ValueError, "q: .* head size of at least 64"),
        (lambda c: {"k": c["k"].double()}, TypeError, "k: got float64"),
        (lambda c: {"pairs": "half"}, TypeError, "keyword 'pairs'"),
    ],
)
def test_bad_input_is_named(change, error, message):
    case = make()
    with pytest.raises(error, match=message):
        lb.rope_positions(**case | change(case))
