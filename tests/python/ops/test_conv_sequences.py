"""The convolution on packed sequences and on a pool of states, and its gradients."""

from itertools import pairwise

import pytest
import torch

import lastbit as lb
from lastbit import cases
from lastbit._ops.conv.spec import eager_conv

OFFSETS = [0, 1, 1, 3, 20, 21, 90]


def make(device="cpu", **keywords):
    case = cases.causal_conv1d(**{"tokens": OFFSETS[-1], "with_bias": True} | keywords)
    return cases.to_torch(case, device)


def pool_of(slots, like):
    return torch.from_numpy(cases.random((slots, like.shape[1], 4), stream="pool")).to(like)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("channels_adjacent", [True, False])
def test_each_packed_sequence_has_the_bits_that_it_has_alone(dtype, channels_adjacent, device):
    case = make(device, dtype=dtype)
    x = case.pop("x")
    x = x if channels_adjacent else x.contiguous()
    pieces = [
        x[..., start:end].clone(memory_format=torch.contiguous_format)
        for start, end in pairwise(OFFSETS)
    ]
    for function in (lb.causal_conv1d, lb.oracle.causal_conv1d):
        alone = torch.cat([function(piece, **case) for piece in pieces], -1)
        lb.assert_bit_equal(function(x, **case, cu_seqlens=OFFSETS), alone)


def test_a_pool_is_updated_only_in_the_slots_that_are_named(device):
    case = make(device)
    x = case.pop("x")
    slots = [5, 2, -1, 0, 3, 7]  # with a padding slot of 0
    pool = pool_of(8, x)
    expected_pool, expected = pool.clone(), torch.zeros_like(x)
    for slot, (start, end) in zip(slots, pairwise(OFFSETS), strict=True):
        if slot > 0:
            state = expected_pool[slot : slot + 1]
            expected[..., start:end] = lb.causal_conv1d_update(x[..., start:end], state, **case)
    out = lb.causal_conv1d_update(
        x, pool, **case, cu_seqlens=OFFSETS, state_indices=slots, padding_slot=0
    )
    lb.assert_bit_equal((out, pool), (expected, expected_pool))


def test_decode_from_a_pool(device):
    case = make(device, batch=3, tokens=1)
    pool = pool_of(5, case["x"])
    gathered = pool[[4, 0, 2]]
    expected = lb.causal_conv1d_update(**case, state=gathered)
    lb.assert_bit_equal(
        lb.causal_conv1d_update(**case, state=pool, state_indices=[4, 0, 2]), expected
    )
    lb.assert_bit_equal(pool[[4, 0, 2]], gathered)


def test_gradients_are_eagers(device):
    pytest.importorskip("transformers", minversion="5.17")
    case = {name: x.requires_grad_() for name, x in make(device).items()}

    def gradients(y):
        return torch.autograd.grad(y, list(case.values()), case["x"].detach())

    lb.assert_bit_equal(gradients(lb.causal_conv1d(**case)), gradients(eager_conv(**case)))
    halves = [eager_conv(**case | {"x": x}) for x in (case["x"][..., :30], case["x"][..., 30:])]
    packed = lb.causal_conv1d(**case, cu_seqlens=[0, 30, 90])
    lb.assert_bit_equal(gradients(packed), gradients(torch.cat(halves, -1)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens": [0, 50, 40, 90]}, "cu_seqlens: got 40 at index 2, .* 90 tokens of x"),
        ({"state_indices": [0, 1]}, r"state_indices: got shape \[2\], wanted \[3\]"),
        ({"state_indices": [0, 1, 1]}, "got slot 1 twice"),
        ({"state_indices": [0, 1, 4]}, "state_indices: got 4 at index 2"),
        ({"state_indices": None}, r"state: got shape \[4, 64, 4\], wanted \[3, 64, 4\]"),
    ],
)
def test_bad_offsets_and_slots_are_named_and_the_pool_is_left_alone(change, message):
    case = make() | {"cu_seqlens": [0, 30, 40, 90], "state_indices": [0, 1, 2]} | change
    pool = pool_of(4, case["x"])
    with pytest.raises(ValueError, match=message):
        lb.causal_conv1d_update(**case, state=pool)
    lb.assert_bit_equal(pool, pool_of(4, case["x"]))


@pytest.mark.gpu
def test_on_a_gpu_bad_offsets_and_slots_give_nan():
    case = make("cuda")
    assert lb.causal_conv1d(**case, cu_seqlens=[0, 200, 90])[..., 10:].isnan().all()
    pool = pool_of(2, case["x"])
    out = lb.causal_conv1d_update(**case, state=pool, cu_seqlens=[0, 9, 90], state_indices=[0, 2])
    assert out[..., :9].isfinite().all()
    assert out[..., 9:].isnan().all()
