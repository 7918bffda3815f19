"""The oracles against exact rationals and mpmath."""

import functools
import itertools

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lastbit as lb
from exact import DTYPES, mp, rationals, rounded, wide
from lastbit import cases, oracle
from lastbit._base.arrays import numpy_dtype

PRECISIONS = (53, 113, 256, 512)
at_every_precision = pytest.mark.parametrize("precision", PRECISIONS)
GDN_INPUTS = oracle.GdnGradients._fields


def assert_right(got, truth, precision):
    """Wider arithmetic leaves the correctly rounded FP64; double comes within a few ULPs."""
    if precision > 53:
        lb.assert_bit_equal(got, rounded(truth))
    else:
        assert lb.compare(got, rounded(truth)).rel_l2_error < 4e-15


# RoPE


def rotation(cos, sin, size, pairing="half", table="lane", rotated="front", negate_sin=False):
    """One token's map as a matrix of rationals."""
    width = len(cos) * (1 if table == "lane" else 2)
    start = 0 if rotated == "front" else size - width
    matrix = rationals(np.diag([not start <= lane < start + width for lane in range(size)]))
    for i in range(width // 2):
        halves, neighbours = (i, i + width // 2), (2 * i, 2 * i + 1)
        read = halves if pairing == "half" else neighbours
        written = neighbours if pairing == "adjacent" else halves
        for member, lane in enumerate(written):
            entry = {"lane": lane, "pair": i, "doubled": lane // 2}[table]
            sign = (1 if member else -1) * (-1 if negate_sin else 1)
            matrix[start + lane, start + read[member]] = cos[entry]
            matrix[start + lane, start + read[1 - member]] = sign * sin[entry]
    return matrix


@at_every_precision
@pytest.mark.parametrize("pairing", ["half", "adjacent", "adjacent_to_half"])
@pytest.mark.parametrize(
    ("recipe", "dtype"),
    [
        ({}, "bfloat16"),
        ({"table": "pair", "rotated": "back"}, "float16"),
        ({"table": "doubled"}, "float32"),
        ({"negate_sin": True}, "float64"),
    ],
)
def test_rope_and_its_gradient_are_correctly_rounded(pairing, recipe, dtype, precision):
    recipe = recipe | {"pairing": pairing}
    angles = "pairs" if "table" in recipe else "lanes"
    shape = {"batch": 2, "tokens": 2, "heads": 2, "key_heads": 1, "head_size": 7, "rotary_size": 4}
    q, k, cos, sin, _ = cases.rope(**shape, angles=angles, dtype="float32").values()
    settings = {"precision": precision, "dtype": dtype, **recipe}
    forward = oracle.rope(q, k, cos, sin, **settings)
    backward = oracle.rope_backward(q, k, cos, sin, **settings)
    for b, t in np.ndindex(2, 2):
        matrix = rotation(rationals(cos[b, t]), rationals(sin[b, t]), 7, **recipe)
        for x, y, grad in zip((q, k), forward, backward, strict=True):
            lb.assert_bit_equal(y[b, :, t], rounded(rationals(x[b, :, t]) @ matrix.T, dtype))
            lb.assert_bit_equal(grad[b, :, t], rounded(rationals(x[b, :, t]) @ matrix, dtype))


def test_rope_gathers_and_rounds_its_tables_as_asked():
    q, _, cos, sin, _ = cases.rope(tokens=3, head_size=8, table_dtype="float32").values()
    rows = [[2, 0, 2]]
    tables = [x[0][rows[0]][None].astype(q.dtype) for x in (cos, sin)]
    got = oracle.rope(q, None, cos[0], sin[0], positions=rows, round_tables=True)
    lb.assert_bit_equal(got, oracle.rope(q, None, *tables))


# One rounding


def add(x, y, **settings):
    """x + y, as the first lane of a rotation."""
    q = np.stack([x, y], -1).astype(np.float64)[:, None]
    ones = np.ones((1, 2))
    return oracle.rope(q, None, ones, -ones, **settings)[0][:, 0, 0]


def passed_through(x, **settings):
    """x, as the solution of I y = x."""
    return oracle.tri_solve(np.zeros((1, 1)), np.array([x], np.float64), **settings)[0]


@at_every_precision
@pytest.mark.parametrize("dtype", DTYPES[:3])
def test_ties_go_to_even_and_the_least_excess_breaks_them(dtype, precision):
    info = ml_dtypes.finfo(numpy_dtype(dtype))
    eps, least, normal = float(info.eps), float(info.smallest_subnormal), float(info.tiny)
    overflow = (float(info.max) + 2.0 ** int(info.maxexp)) / 2
    ties = [1 + eps / 2, 1 + 3 * eps / 2, 2 - eps / 2, least / 2, 3 * least / 2]
    ties += [normal - least / 2, overflow]
    excesses = (0, 2.0**-40, -(2.0**-40), 2.0**-700, -(2.0**-700))
    x, excess = np.array(list(itertools.product([*ties, *np.negative(ties)], excesses))).T
    got = add(x, x * excess, precision=precision, dtype=dtype)
    lb.assert_bit_equal(got, rounded(rationals(x) * (1 + rationals(excess)), dtype))
    assert got[:5].tolist() == [1, 1 + eps, 1, 1 + eps, 1]


@at_every_precision
def test_fp64_results_are_rounded_once_too(precision):
    largest = np.finfo(np.float64).max
    x = np.array([1, 1 + 2.0**-52, 1, 1, largest, largest, 2.0**-1022])
    y = np.array(
        [2.0**-53, 2.0**-53, 2.0**-53 + 2.0**-105, -(2.0**-54), 2.0**970, 2.0**969, -5e-324]
    )
    lb.assert_bit_equal(add(x, y, precision=precision), rounded(rationals(x) + rationals(y)))


@at_every_precision
@pytest.mark.parametrize("dtype", DTYPES)
def test_zeros_keep_their_sign_and_nans_and_infinities_pass(dtype, precision):
    specials = [0.0, -0.0, np.inf, -np.inf, np.nan]
    settings = {"precision": precision, "dtype": dtype}
    expected = np.array(specials).astype(numpy_dtype(dtype))
    lb.assert_bit_equal(passed_through(specials, **settings), expected)
    x, y = np.array(list(itertools.product([*specials, 1.0, -1.0], repeat=2))).T
    with np.errstate(invalid="ignore"):
        lb.assert_bit_equal(add(x, y, **settings), (x + y).astype(expected.dtype))


@given(
    st.lists(st.floats(-7e4, 7e4).filter(bool) | st.floats(1e-320, 1e300), min_size=1, max_size=9),
    st.sampled_from(DTYPES),
    st.sampled_from(PRECISIONS),
)
def test_any_double_is_rounded_correctly(x, dtype, precision):
    lb.assert_bit_equal(passed_through(x, dtype=dtype, precision=precision), rounded(x, dtype))


# The gated delta rule


def gdn_case(**keywords):
    shape = {"tokens": 4, "heads": 4, "key_heads": 2, "key_size": 3, "value_size": 2}
    gates = {"decay": 0.3, "beta_range": (0, 2), "with_state": True, "dtype": "float32"}
    return cases.gated_delta_rule(**shape | gates | keywords)


def packed_case(**keywords):
    """Three sequences, one of them empty."""
    case = gdn_case(**keywords)
    states = cases.random((3, *case["initial_state"].shape[1:]))
    return case | {"cu_seqlens": [0, 1, 1, case["q"].shape[1]], "initial_state": states}


GDN_CASES = {
    "l2norm, grouped heads": lambda: gdn_case(tokens=3),
    "scale, batch, no state": lambda: (
        gdn_case(batch=2, tokens=2, heads=2, l2norm=False, with_state=False) | {"scale": 0.3}
    ),
    "packed": lambda: packed_case(heads=2, key_heads=1, dtype="bfloat16"),
}


def widened(case):
    """With mpmath numbers, and with zeros for a missing state."""
    if case["initial_state"] is None:
        batch, _, heads, values = case["v"].shape
        case = case | {"initial_state": np.zeros((batch, heads, case["q"].shape[-1], values))}
    return case | {name: wide(case[name]) for name in GDN_INPUTS}


def delta_rule(q, k, v, g, beta, initial_state, use_qk_l2norm_in_kernel, **options):
    if use_qk_l2norm_in_kernel:
        root = np.frompyfunc(mp.sqrt, 1, 1)
        q, k = (x / root((x * x).sum(-1, keepdims=True) + mp.mpf("1e-6")) for x in (q, k))
    q = q * options.get("scale", 1 / mp.sqrt(q.shape[-1]))
    spans = list(itertools.pairwise(options.get("cu_seqlens", (0, q.shape[1]))))
    out, states = np.empty_like(v), initial_state.copy()
    for n, (b, span) in enumerate(itertools.product(range(len(q)), spans)):
        for t, h in itertools.product(range(*span), range(v.shape[2])):
            query, key = (x[b, t, h * q.shape[2] // v.shape[2]] for x in (q, k))
            state = states[n, h] * mp.exp(g[b, t, h])
            states[n, h] = state + np.outer(key, (v[b, t, h] - key @ state) * beta[b, t, h])
            out[b, t, h] = query @ states[n, h]
    return out, states


@at_every_precision
@pytest.mark.parametrize("name", GDN_CASES)
def test_gdn_follows_its_definition(name, precision):
    case = GDN_CASES[name]()
    got = oracle.gated_delta_rule(**case, output_final_state=True, precision=precision)
    for result, truth in zip(got, delta_rule(**widened(case)), strict=True):
        assert_right(result, truth, precision)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_longer_and_wider_gdn_in_every_dtype(dtype):
    case = gdn_case(tokens=35, heads=1, key_heads=1, value_size=17)
    settings = {"dtype": dtype, "precision": 113 if dtype == "float64" else 53}
    got = oracle.gated_delta_rule(**case, output_final_state=True, **settings)
    lb.assert_bit_equal(got, [rounded(x, dtype) for x in delta_rule(**widened(case))])


@at_every_precision
@pytest.mark.parametrize("gate", [-np.inf, -1e30, -3e9])
def test_a_closed_gate_forgets_everything_before_it(gate, precision):
    case = gdn_case()
    case["g"][:, 2] = gate
    afresh = case | {name: case[name][:, 2:].copy() for name in GDN_INPUTS[:5]}
    afresh["g"][:, 0], afresh["initial_state"] = 0, None
    out, _ = oracle.gated_delta_rule(**case, precision=precision)
    assert_right(out[:, 2:], delta_rule(**widened(afresh))[0], precision)
    gradients = oracle.gated_delta_rule_backward(**case, grad_out=case["v"], precision=precision)
    assert all(np.isfinite(x).all() for x in gradients)
    assert not gradients.g[:, 2].any()


@at_every_precision
@pytest.mark.parametrize("name", GDN_INPUTS[1:5])
def test_a_nan_reaches_only_the_later_tokens_of_its_own_head(name, precision):
    case = gdn_case(key_heads=4)
    case[name][0, 2, 1] = np.nan
    expected = np.zeros(case["v"].shape, bool)
    expected[0, 2:, 1] = True
    assert (np.isnan(oracle.gated_delta_rule(**case, precision=precision)[0]) == expected).all()


@pytest.mark.parametrize("name", ["q", "k", "v", "g", "beta", "initial_state"])
@pytest.mark.parametrize("scale", [1e-310, 1e-160, 1e-30, 1e4, 1e160])
def test_no_precision_is_worse_than_a_lower_one_at_any_scale(name, scale):
    case = gdn_case(tokens=3, heads=1, key_heads=1)
    case[name] = case[name].astype(np.float64) * (min(scale, 1e4) if name == "g" else scale)
    expected = rounded(delta_rule(**widened(case))[0])
    for precision in PRECISIONS:
        values, errors = oracle.gated_delta_rule(**case, precision=precision, estimate_error=True)
        assert (errors[0] != 0)[values[0] != expected].all()
        assert precision == 53 or values[0].tolist() == expected.tolist()


@functools.cache
def differences(name):
    """The upstream gradients, and each input's by central differences that are good to 2^-390."""
    case = widened(GDN_CASES[name]())
    upstream = [cases.random(case[x].shape, stream=f"grad {x}") for x in ("v", "initial_state")]
    weights = [wide(x) for x in upstream]
    step = mp.mpf(2) ** -200

    def loss(of, index, shift):
        moved = case[of].copy()
        moved[index] += shift
        results = delta_rule(**case | {of: moved})
        return sum((x * weight).sum() for x, weight in zip(results, weights, strict=True))

    gradients = {of: np.empty_like(case[of]) for of in GDN_INPUTS}
    for of, gradient in gradients.items():
        for index in np.ndindex(gradient.shape):
            gradient[index] = (loss(of, index, step) - loss(of, index, -step)) / (2 * step)
    return upstream, gradients


@at_every_precision
@pytest.mark.parametrize("name", GDN_CASES)
def test_all_six_gradients_match_high_precision_differences(name, precision):
    (grad_out, grad_state), truth = differences(name)
    got = oracle.gated_delta_rule_backward(
        **GDN_CASES[name](), grad_out=grad_out, grad_final_state=grad_state, precision=precision
    )
    for of in GDN_INPUTS:
        assert_right(getattr(got, of) + 0.0, truth[of], precision)  # a difference has no -0


def test_the_gradients_of_a_long_sequence_match_a_difference_along_one_direction():
    case = gdn_case(tokens=70, heads=2, key_heads=1, decay=0.02)
    gradients = oracle.gated_delta_rule_backward(**case, grad_out=case["v"])._asdict()
    start, step = widened(case), mp.mpf(2) ** -200

    def loss(moved):
        return (delta_rule(**start | moved)[0] * start["v"]).sum()

    base = loss({})
    for of, gradient in gradients.items():
        direction = cases.random(gradient.shape, stream="direction")
        slope = (loss({of: start[of] + wide(direction) * step}) - base) / step
        assert (gradient * direction).sum() == pytest.approx(float(slope), rel=1e-12), of


@pytest.mark.parametrize("chunk", [1, 4, 64])
@pytest.mark.parametrize("gate", [-0.1, -np.inf])
def test_the_stages_rebuild_the_token_by_token_results(chunk, gate):
    case = gdn_case(tokens=10)
    case["g"][:, 5] = gate
    stages = oracle.gated_delta_rule_stages(**case, chunk_size=chunk)
    state = case["initial_state"][0]
    close = functools.partial(np.testing.assert_allclose, rtol=0, atol=1e-13, equal_nan=False)
    for n, start in enumerate(range(0, 10, chunk)):
        q, _, gamma, l, scores, u, w, delta, after = (x[n] for x in stages.values())
        so_far = case | {name: case[name][:, : start + chunk] for name in GDN_INPUTS[:5]}
        out, final = oracle.gated_delta_rule(**so_far, output_final_state=True)
        tokens = out.shape[1] - start
        rebuilt = q * np.exp(gamma)[..., None] @ state + scores @ delta
        close(rebuilt[:, :tokens], out[0, start:].swapaxes(0, 1))
        close(after, final[0])
        close(delta, u - w @ state)
        written = so_far["v"].astype(float) * so_far["beta"][..., None]
        close((u + l @ u)[:, :tokens], written[0, start:].swapaxes(0, 1))
        state = after


def test_the_stages_of_packed_sequences_are_those_of_each_alone():
    case = packed_case(tokens=7)
    stages = oracle.gated_delta_rule_stages(**case, chunk_size=4)
    last = {name: case[name][:, 1:] for name in GDN_INPUTS[:5]}
    last |= {"initial_state": case["initial_state"][2:], "cu_seqlens": None}
    for name, alone in oracle.gated_delta_rule_stages(**case | last, chunk_size=4).items():
        lb.assert_bit_equal(stages[name][1:], alone, name=name)


# Triangular systems


def solved(l, b):
    l, x = rationals(np.tril(l, -1)), rationals(b)
    for i in range(len(x)):
        x[i] -= l[i] @ x
    return x


@at_every_precision
def test_inverse_solve_and_condition_number(precision):
    l = cases.tri_inverse(count=2, size=9, similarity=0.5)["l"]
    noisy = l + np.triu(np.full_like(l, np.nan))
    b = cases.random((2, 9, 3), dtype="float64")
    inverses = oracle.tri_inverse(noisy, precision=precision)
    solutions = oracle.tri_solve(noisy, b, precision=precision)
    conditions = oracle.condition_number(noisy, precision=precision)
    for m in range(2):
        system, inverse = rationals(l[m] + np.eye(9)), solved(l[m], np.eye(9))
        assert (system @ inverse == np.eye(9)).all()
        assert_right(inverses[m], inverse, precision)
        assert_right(solutions[m], inverse @ rationals(b[m]), precision)
        condition = abs(system).sum(1).max() * abs(inverse).sum(1).max()
        assert_right(conditions[m, None], [condition], precision)


@at_every_precision
def test_the_matrix_of_minus_ones_has_an_inverse_that_doubles_in_each_row(precision):
    l = np.full((64, 64), -1, np.float16)
    i, j = np.indices(l.shape)
    inverse = oracle.tri_inverse(l, precision=precision)
    lb.assert_bit_equal(inverse, np.tril(2.0 ** (i - j - 1), -1) + np.eye(64))
    assert inverse[63, 0] == 2.0**62
    assert oracle.condition_number(l, precision=precision) == 64 * 2.0**63


@at_every_precision
def test_a_nan_makes_the_condition_number_nan(precision):
    l = np.zeros((4, 4))
    l[1, 0] = np.nan
    assert np.isnan(oracle.condition_number(l, precision=precision))


@at_every_precision
def test_the_convolution(precision):
    case = cases.causal_conv1d(tokens=5, channels=2, with_bias=True, with_state=True)
    history = wide(np.concatenate([case["state"][..., 1:], case["x"]], -1))
    weight = wide(case["weight"])
    sums = sum(history[..., j : j + 5] * weight[:, j, None] for j in range(4))
    sums += wide(case["bias"])[:, None]
    silu = np.frompyfunc(lambda x: x / (1 + mp.exp(-x)), 1, 1)
    assert_right(oracle.causal_conv1d(**case, precision=precision), silu(sums), precision)


# What only a higher precision gets right, and the oracle's estimate of its own error


@at_every_precision
@pytest.mark.parametrize("bits", [52, 53, 112, 113, 255, 256, 511, 512])
def test_each_precision_has_exactly_its_bits_and_estimates_what_it_lost(bits, precision):
    """Both ops form 1 + 2^-bits, and then take the 1 away."""
    tiny = 2.0**-bits
    settings = {"precision": precision, "estimate_error": True}
    expected = (tiny * (bits < precision), tiny * (precision <= bits))
    l = np.array([[0, 0, 0], [-1, 0, 0], [1, -1, 0]], np.float32)
    value, error = oracle.tri_solve(l, np.array([[1], [tiny], [0]]), **settings)
    assert (value[2, 0], error[2, 0]) == expected

    one = np.ones((1, 2, 1, 1))
    v, beta = np.array([2, 0.5]).reshape(one.shape), np.array([[[tiny], [2]]])
    value, error = oracle.gated_delta_rule(-one, one, v, 0 * beta, beta, one[:, :1], **settings)
    assert (value[0][0, 1, 0, 0], error[0][0, 1, 0, 0]) == expected


def test_the_estimate_in_double_is_the_true_error():
    case = gdn_case()
    estimate = oracle.gated_delta_rule(**case, output_final_state=True, estimate_error=True)
    (grad_out, grad_state), gradients = differences("packed")
    backward = oracle.gated_delta_rule_backward(
        **GDN_CASES["packed"](), grad_out=grad_out, grad_final_state=grad_state, estimate_error=True
    )
    for value, error, truth in (
        *zip(*estimate, delta_rule(**widened(case)), strict=True),
        *zip(*backward, gradients.values(), strict=True),
    ):
        assert error.any()
        np.testing.assert_allclose(error, rounded(abs(wide(value) - truth)), rtol=1e-9, atol=1e-30)


@at_every_precision
def test_the_estimate_shrinks_with_the_precision_and_leaves_out_the_last_rounding(precision):
    settings = {"precision": precision, "dtype": "bfloat16"}
    value, (error, none) = oracle.gated_delta_rule(**gdn_case(), **settings, estimate_error=True)
    lb.assert_bit_equal(value, oracle.gated_delta_rule(**gdn_case(), **settings))
    assert none is None
    assert 1 / 16 < error.max() * 2.0**precision < 64


# Empty and bad arguments


@pytest.mark.parametrize("precision", [53, 256])
def test_empty_inputs(precision):
    settings = {"precision": precision, "estimate_error": True}
    for shape in ((0, 3, 3), (2, 0, 0)):
        assert oracle.tri_inverse(np.zeros(shape), **settings).error.shape == shape
    assert oracle.condition_number(np.zeros((0, 3, 3)), **settings).value.shape == (0,)
    assert oracle.tri_solve(np.zeros((3, 3)), np.zeros((3, 0)), **settings).value.shape == (3, 0)
    assert oracle.rope(**cases.rope(tokens=0), **settings).value[0].shape == (1, 4, 0, 64)

    case = gdn_case(tokens=0)
    state = case["initial_state"].astype(np.float64)
    results = oracle.gated_delta_rule(**case, output_final_state=True, **settings).value
    lb.assert_bit_equal(results, (np.zeros((1, 0, 4, 2)), state))
    upstream = {"grad_out": case["v"], "grad_final_state": state}
    gradients = oracle.gated_delta_rule_backward(**case, **upstream, **settings).value
    lb.assert_bit_equal(gradients.initial_state, state)
    assert oracle.gated_delta_rule_stages(**case)["state"].shape == (0, 4, 3, 2)


@pytest.mark.parametrize(
    ("function", "changes", "error", "message"),
    [
        ("tri_inverse", {"precision": 64}, ValueError, "precision: got 64, wanted 53, 113, 256 or"),
        ("tri_inverse", {"precision": "high"}, TypeError, "precision: got str, wanted an integer"),
        ("tri_inverse", {"dtype": "int32"}, TypeError, "dtype: got 'int32'"),
        ("tri_inverse", {"l": np.zeros((2, 2), np.int32)}, TypeError, "l: got int32"),
        ("tri_inverse", {"l": np.zeros((1025, 1025))}, ValueError, "l: got n = 1025, wanted at"),
        ("condition_number", {"l": np.zeros(3)}, ValueError, r"l: got shape \[3\], wanted square"),
        ("tri_solve", {"b": np.zeros(3)}, ValueError, r"b: got shape \[3\], wanted \[..., n, m\]"),
        ("tri_solve", {"b": np.zeros((2, 1))}, ValueError, r"b: got shape \[2, 1\], wanted \[3, 1"),
        ("rope", {"pairs": "half"}, TypeError, "got the keyword 'pairs'"),
        ("rope", {"q": None}, TypeError, "q: got None"),
        ("gated_delta_rule", {"cu_seqlens": [0, 3]}, ValueError, "cu_seqlens: got 3 at index 1"),
        ("gated_delta_rule", {"scale": np.nan}, ValueError, "scale: got nan"),
        ("gated_delta_rule_stages", {"chunk_size": 257}, ValueError, "chunk_size: got 257"),
        ("gated_delta_rule_backward", {"grad_out": np.zeros(4)}, ValueError, "grad_out: got shape"),
    ],
)
def test_bad_input_is_named(function, changes, error, message):
    others = {"rope": cases.rope(tokens=1), "gated": gdn_case()}
    good = others.get(function.partition("_")[0], {"l": np.zeros((3, 3))})
    with pytest.raises(error, match=message):
        getattr(oracle, function)(**good | changes)
