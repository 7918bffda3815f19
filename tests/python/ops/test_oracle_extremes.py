"""The oracles beside ties and on extreme inputs, against exact rationals and mpmath."""

import itertools
from fractions import Fraction

import ml_dtypes
import mpmath
import numpy as np
import pytest

import lastbit as lb
from exact import DTYPES, rationals, rounded
from lastbit import oracle
from lastbit._base.arrays import numpy_dtype

PRECISIONS = (53, 113, 256, 512)
everywhere = pytest.mark.parametrize(
    ("precision", "dtype"), list(itertools.product(PRECISIONS, DTYPES[:3]))
)

mp = mpmath.mp.clone()
mp.prec = 5000


def precise(x):
    return np.frompyfunc(mp.mpf, 1, 1)(np.asarray(x, np.float64))


def fractions(x):
    def convert(each):
        return Fraction(*map(int, mpmath.libmp.to_rational(each._mpf_)))

    return np.frompyfunc(convert, 1, 1)(x)


def ties(dtype, scale=1.0):
    """Two ties, of which the first goes down to even and the second up, and their neighbours."""
    step = scale * float(ml_dtypes.finfo(numpy_dtype(dtype)).eps)
    below = scale + step * np.arange(2)
    return below + step / 2, below, below + step


def assert_values(got, expected):
    assert got.astype(np.float64).ravel().tolist() == np.ravel(expected).tolist()


# Terms far too small for any fixed precision still break a tie.


@everywhere
@pytest.mark.parametrize("scale", [64.0, 256.0, 2.0**14, 2.0**100])
def test_silu_of_a_large_tie_is_just_below_it(precision, dtype, scale):
    if scale > float(ml_dtypes.finfo(numpy_dtype(dtype)).max):
        scale = 2.0**15
    tie, below, _ = ties(dtype, scale)
    value, error = oracle.causal_conv1d(
        tie[None, None], np.ones((1, 1)), precision=precision, dtype=dtype, estimate_error=True
    )
    assert_values(value, below)
    assert error.all()


@everywhere
@pytest.mark.parametrize("excess", [0, 2.0**-60, -(2.0**-200), 2.0**-1074, -(2.0**-1074)])
@pytest.mark.parametrize("big", [0, 2.0**30, 2.0**300])
def test_the_convolution_keeps_every_term(precision, dtype, excess, big):
    taps = np.array([[big, tie, excess, -big] for tie in ties(dtype)[0]])
    weight = np.tile([1, 1, 2.0**-500, 1], (2, 1))
    got = oracle.causal_conv1d(
        taps[None], weight, activation=None, precision=precision, dtype=dtype
    )
    lb.assert_bit_equal(got[0, :, 3], rounded((rationals(taps) * rationals(weight)).sum(1), dtype))


@everywhere
def test_rope_keeps_what_an_fp64_product_drops(precision, dtype):
    tie = ties(dtype)[0]
    cos = np.array([[1 / 3, 1 / 3], [1 / 7, 1 / 7], [0.1, 0.1], [1e-200, 1e-200]])
    q = np.broadcast_to(tie / cos, (1, 4, 2))
    got, _ = oracle.rope(q, None, cos, 0 * cos, 0, precision=precision, dtype=dtype)
    lb.assert_bit_equal(got, rounded(rationals(q) * rationals(cos), dtype))


@everywhere
@pytest.mark.parametrize("sign", [1, -1])
def test_a_solve_keeps_a_product_of_tiny_factors(precision, dtype, sign):
    tie, below, above = ties(dtype)
    l = np.diag([-1e-300] * 4, -1)
    b = np.array([[sign, sign], [0, 0], [0, 0], [0, 0], tie])
    value, error = oracle.tri_solve(l, b, precision=precision, dtype=dtype, estimate_error=True)
    assert_values(value[4], above if sign > 0 else below)
    assert error[4].all()


@everywhere
@pytest.mark.parametrize("gate", [-50, -1e3, -1e7, -1e30])
@pytest.mark.parametrize("sign", [1, -1])
def test_what_is_left_of_a_decayed_state_breaks_a_tie(precision, dtype, gate, sign):
    """With k = q = 1 and beta = 1/2, the output is (exp(g) S + v) / 2."""
    tie, below, above = ties(dtype)
    one = np.ones((1, 1, 1, 1))
    inputs = (one, one, 2 * tie * one, gate * one[0], one[0] / 2, sign * one * [1, 1])
    settings = {"precision": precision, "dtype": dtype, "estimate_error": True}
    values, errors = oracle.gated_delta_rule(*inputs, output_final_state=True, **settings)
    for value, error in zip(values, errors, strict=True):
        assert_values(value, above if sign > 0 else below)
        assert error.all()


@everywhere
@pytest.mark.parametrize("gate", [1e-30, -1e-300])
def test_a_gradient_beside_a_tie(precision, dtype, gate):
    """With beta = 0 the state's gradient is exp(g) times the output's."""
    tie, below, above = ties(dtype)
    one = np.ones((1, 1, 1, 1))
    inputs = (one, one, one * [1, 1], gate * one[0], 0 * one[0])
    got = oracle.gated_delta_rule_backward(
        *inputs, grad_out=tie * one, precision=precision, dtype=dtype
    )
    assert_values(got.initial_state, above if gate > 0 else below)


@everywhere
def test_a_true_tie_behind_inexact_steps_goes_to_even(precision, dtype):
    """Nine lanes make the scale 1/3, which v's factor of 3 undoes."""
    tie, below, above = ties(dtype)
    key, one = np.eye(9)[0].reshape(1, 1, 1, 9), np.ones((1, 1, 1))
    v = 3 * tie * one[None]
    got, _ = oracle.gated_delta_rule(key, key, v, 0 * one, one, precision=precision, dtype=dtype)
    assert_values(got, [below[0], above[1]])


@everywhere
@pytest.mark.parametrize("angle", [1e-9, 1e-100, 1e-300])
def test_the_cosine_of_a_tiny_angle_is_below_one(precision, dtype, angle):
    tie, below, _ = ties(dtype)
    config = {"head_dim": 2, "rope_theta": 1e4}
    q = np.stack([tie, 0 * tie], -1).reshape(1, 2, 1, 2)
    got, _ = oracle.rope_exact_angles(
        q, None, config, np.array([[angle]]), precision=precision, dtype=dtype
    )
    assert_values(got[..., 0], below)


@everywhere
@pytest.mark.parametrize("size", [5e-324, 1e-170, 1.0, 1e170, 1.7e308])
def test_a_norm_at_any_scale_and_a_gate_just_below_one(precision, dtype, size):
    weight, below, _ = ties(dtype)
    x, gate = np.full(2, size), np.full(2, 900.0)
    settings = {"activation": "sigmoid", "precision": precision, "dtype": dtype}
    assert_values(oracle.gated_rms_norm(x, gate, weight, 0.0, **settings), below)


@everywhere
def test_softplus_of_a_large_tie_is_just_above_it(precision, dtype):
    a, _, above = ties(dtype, 1024.0)
    zeros = np.zeros(2)
    g, _ = oracle.gdn_gates(a, zeros, zeros, zeros, precision=precision, dtype=dtype)
    assert_values(g, -above)


# A higher precision is never worse, and an estimate is never 0 for a wrong value.


def assert_improves(run, truth):
    """Past 53 bits, these results in FP64 are correctly rounded."""
    expected = rounded(truth)
    for precision in PRECISIONS:
        value, error = run(precision=precision, estimate_error=True)
        assert (error != 0)[value != expected].all(), precision
        if precision > 53:
            assert value.tolist() == expected.tolist(), precision


@pytest.mark.parametrize("which", [0, 1])
def test_huge_angles(which):
    """The last but one is the double nearest to a multiple of pi / 2."""
    positions = [0.8, -3, 1e15, 2.0**100, -1e40, 1e160, 6381956970095103 * 2.0**797, 1.7e308]
    config = {"head_dim": 2, "rope_theta": 1e4}

    def run(**settings):
        results = oracle.rope_tables(config, np.array(positions), **settings)
        return [tables[which][..., 0].ravel() for tables in results]

    assert_improves(
        run, fractions(np.frompyfunc((mp.cos, mp.sin)[which], 1, 1)(precise(positions)))
    )


def test_silu_over_the_whole_range():
    sizes = [5e-324, 1e-300, 1e-20, 1, 37, 700, 720, 745, 800, 1e4]
    x = np.array([*sizes, *np.negative(sizes)])
    truth = fractions(np.frompyfunc(lambda y: y / (1 + mp.exp(-y)), 1, 1)(precise(x)))
    huge = np.array([2.0**29, 2.0**31, 3e9, 1e19, 1e38, 1e308])
    x, truth = np.concatenate([x, huge, -huge]), np.concatenate([truth, huge, 0 * huge])

    def run(**settings):
        return [y[0, 0] for y in oracle.causal_conv1d(x[None, None], np.ones((1, 1)), **settings)]

    assert_improves(run, truth)


def test_sums_of_products_of_any_size():
    generator = np.random.default_rng(0)

    def draw(*shape):
        return np.ldexp(generator.integers(-3, 4, shape), generator.integers(-8, 8, shape) * 53)

    x, weight = draw(1, 300, 8), draw(300, 8)

    def run(**settings):
        return [y[0, :, -1] for y in oracle.causal_conv1d(x, weight, activation=None, **settings)]

    assert_improves(run, (rationals(x[0]) * rationals(weight)).sum(1))


@pytest.mark.parametrize("precision", PRECISIONS)
def test_an_estimate_is_zero_only_for_an_exact_value(precision):
    generator = np.random.default_rng(1)
    l, b = (
        np.ldexp(generator.integers(-1, 2, shape), generator.integers(-3, 1, shape) * 350)
        for shape in ((60, 6, 6), (60, 6, 2))
    )
    truth = rationals(b)
    for i in range(6):
        truth[:, i] -= (rationals(l[:, i, :i, None]) * truth[:, :i]).sum(1)
    value, error = oracle.tri_solve(l, b, precision=precision, estimate_error=True)
    assert (error != 0)[value != rounded(truth)].all()
    if precision == 53:
        exact = rationals(value) == truth
        assert error[~exact].all()
        assert (error[exact] <= 5e-324).all()
