"""The convolution's features. Its bits are held to eager's in test_recorded.py."""

import pytest
import torch

import lastbit as lb
from lastbit import cases
from lastbit._ops.conv.spec import eager_conv, eager_update


def make(device="cpu", **keywords):
    return cases.to_torch(cases.causal_conv1d(**{"batch": 2, "tokens": 40} | keywords), device)


@pytest.mark.parametrize("width", [1, 4, 8])
@pytest.mark.parametrize("activation", ["silu", None])
def test_oracle_and_twin_against_eager_in_double(width, activation, device):
    pytest.importorskip("transformers", minversion="5.17")
    case = make(device, width=width, dtype="float32", with_bias=True)
    true = eager_conv(**{name: x.double() for name, x in case.items()}, activation=activation)
    assert (
        lb.compare(lb.oracle.causal_conv1d(**case, activation=activation), true).rel_l2_error
        < 1e-15
    )
    assert lb.compare(lb.causal_conv1d(**case, activation=activation), true).rel_l2_error < 2e-7


def test_calls_that_eager_gives_to_cudnn_warn():
    with pytest.warns(lb.ParityWarning, match="adds a bias last"):
        lb.causal_conv1d(**make(tokens=1, with_bias=True))
    with pytest.warns(lb.ParityWarning, match="FP32's precision"):
        lb.causal_conv1d(torch.ones(255, 1, 2).mT, torch.ones(2, 4))
    with pytest.warns(lb.ParityWarning, match="FP32's precision"):  # eager widens x to the weight
        lb.causal_conv1d(torch.ones(255, 1, 2).bfloat16().mT, torch.ones(2, 4))
    with pytest.warns(lb.ParityWarning, match="FP32's precision"):
        lb.causal_conv1d(**make(channels=1, dtype="float32"))
    with pytest.warns(lb.ParityWarning, match="adds a bias last"):
        lb.causal_conv1d(**make(channels=1, with_bias=True))
    lb.causal_conv1d(**make(channels=1))  # a warning would be an error


def test_updates_continue_a_prefill_and_keep_the_last_inputs(device):
    case = make(device)
    x = case.pop("x")
    state = torch.zeros_like(x[..., :4])
    pieces = [
        lb.causal_conv1d_update(piece, state, **case) for piece in x.split([1, 2, 20, 0, 17], -1)
    ]
    lb.assert_bit_equal(torch.cat(pieces, -1), lb.causal_conv1d(x, **case))
    lb.assert_bit_equal(torch.cat(pieces, -1), lb.causal_conv1d(x.contiguous(), **case))
    lb.assert_bit_equal(state, x[..., -4:])


def test_a_long_update_continues_from_its_state(device):
    case = make(device, tokens=100)
    x = case.pop("x")
    state = x[..., :4].clone()
    y = lb.causal_conv1d_update(x[..., 4:], state, **case)
    lb.assert_bit_equal(y, lb.causal_conv1d(x.contiguous(), **case)[..., 4:])
    lb.assert_bit_equal(state, x[..., -4:])


def test_the_oracle_reads_a_state_and_leaves_it_alone():
    pytest.importorskip("transformers", minversion="5.17")
    case = make(dtype="float32", with_state=True, tokens=2)
    true = lb.oracle.causal_conv1d(**case, precision=113)
    assert lb.compare(eager_update(**case), true).rel_l2_error < 2e-7


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda c: {"x": c["x"][0]}, ValueError, r"x: got shape \[64, 40\], wanted \[B, C, T\]"),
        (lambda c: {"weight": c["weight"][:5]}, ValueError, "weight: got shape"),
        (lambda c: {"weight": c["weight"].repeat(1, 3)}, ValueError, "width of 12, wanted 1 to 8"),
        (lambda c: {"bias": torch.zeros(64)}, TypeError, "bias: got float32, wanted bfloat16"),
        (
            lambda c: {"state": c["state"][..., :2]},
            ValueError,
            "state: got 2 past inputs, wanted 3 to 8",
        ),
        (lambda c: {"state": c["x"][..., :4]}, ValueError, "overlaps x"),
        (lambda c: {"activation": "relu"}, ValueError, "activation: got 'relu'"),
        (lambda c: {"weight": c["weight"].requires_grad_()}, NotImplementedError, "weight: "),
    ],
)
def test_bad_input_is_named(change, error, message):
    case = make(with_state=True)
    with pytest.raises(error, match=message):
        lb.causal_conv1d_update(**case | change(case))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [2, 40])
def test_the_kernels_silu_is_torchs_for_every_bfloat16(tokens):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16, device="cuda").view(torch.bfloat16)
    x = every.new_zeros(1, tokens, len(every)).mT
    x[0, :, -1] = every
    weight = every.new_tensor([0, 0, 0, 1]).expand(len(every), 4)
    expected = torch.nn.functional.silu(every + 0)  # the sum starts from +0
    lb.assert_bit_equal(lb.causal_conv1d(x, weight)[0, :, -1], expected)
