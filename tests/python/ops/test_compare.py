import math

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import lastbit as lb
from exact import DTYPES
from lastbit import cases
from lastbit._base.arrays import numpy_dtype

in_every_dtype = pytest.mark.parametrize("dtype", [numpy_dtype(name) for name in DTYPES], ids=str)


def compare(actual, expected, dtype=np.float32):
    return lb.compare(np.array(actual).astype(dtype), np.array(expected).astype(dtype))


@in_every_dtype
def test_ulps_count_the_values_in_between(dtype):
    info = ml_dtypes.finfo(dtype)
    eps, least = float(info.eps), float(info.smallest_subnormal)
    for a, b, ulps in [
        (1, 1 + eps, 1),
        (1 - eps, 1 + eps, 3),
        (1, 4, 2 / eps),
        (-least, 2 * least, 3),
        (-0.0, least, 1),
        (float(info.tiny), float(info.tiny) - least, 1),
        (float(info.max), math.inf, 1),
    ]:
        assert compare([a], [b], dtype).max_ulps == compare([-b], [-a], dtype).max_ulps == ulps


@in_every_dtype
def test_nans_infinities_and_zeros(dtype):
    assert compare([np.nan, np.inf, -np.inf, -0.0], [-np.nan, np.inf, -np.inf, -0.0], dtype)

    zeros = compare([0.0, -0.0, 1], [-0.0, -0.0, 1], dtype)
    assert not zeros
    assert (zeros.differing, zeros.zero_sign_mismatches, zeros.max_ulps) == (1, 1, 0)
    assert zeros.rel_l2_error == zeros.max_abs_error == 0
    assert "1 differ only in the sign of zero" in str(zeros)

    nans = compare([9, np.nan, 1], [1, 1, np.nan], dtype)
    assert (nans.differing, nans.nan_mismatches, nans.max_ulps) == (3, 2, math.inf)
    assert (nans.first.position, nans.worst.position) == ((0,), (1,))
    assert "2 are NaN on one side only" in str(nans)
    for each in (nans, compare([np.inf], [1], dtype), compare([np.inf], [-np.inf], dtype)):
        assert each.max_abs_error == each.max_rel_error == each.rel_l2_error == math.inf


def test_norms_skip_what_matches_but_is_not_finite_and_relative_errors_skip_zeros():
    found = compare([np.inf, np.nan, 3, 8], [np.inf, np.nan, 0, 4])
    assert (found.max_abs_error, found.max_rel_error, found.rel_l2_error) == (4, 1, 5 / 4)
    assert compare([1], [0]).rel_l2_error == math.inf
    for size in (2.0**1000, 2.0**-1000):
        assert compare([3 * size], [2 * size], np.float64).rel_l2_error == 0.5


def test_a_wider_expected_value_is_rounded_once_but_keeps_its_error():
    above_a_tie = np.array([1 + 2.0**-8 + 2.0**-40])
    up, down = (np.array([x], ml_dtypes.bfloat16) for x in (1 + 2.0**-7, 1))
    found = lb.compare(up, above_a_tie)
    assert (found.equal, found.dtype, found.max_abs_error) == (True, "bfloat16", 2**-8 - 2**-40)
    assert "to the expected values rounded once" in str(found)
    assert lb.compare(down, above_a_tie).max_ulps == 1
    assert lb.compare(up.astype(np.float32), down).max_ulps == 2**16


def test_the_histograms_edges():
    ulps = np.array([0, 1, 2, 3, 4, 5, 8, 9, 256, 257, 512, 513, 10**6])
    found = compare(1 + ulps * 2.0**-23, np.ones(len(ulps)))
    assert found.histogram == (1, 1, 1, 2, 2, 1, 0, 0, 0, 1, 2, 2)
    assert found.differing_share == 12 / 13
    assert "257-512" in found._repr_html_()


@pytest.mark.parametrize("order", "CF")
def test_first_and_worst_go_by_rows_in_a_large_array(order):
    expected = np.ones((3, 301, 299), np.float32)
    actual = expected.copy(order)
    actual[0, 300, 7], actual[1, 200, 298], actual[2, 0, 0] = 2, 4, 4
    found = lb.compare(actual, expected)
    assert found.first == lb.Difference((0, 300, 7), 2, 1, 2**23)
    assert found.worst == lb.Difference((1, 200, 298), 4, 1, 2**24)
    assert (found.count, found.differing, sum(found.histogram)) == (actual.size, 3, actual.size)


def test_reversed_stepped_and_broadcast_views():
    x = cases.random((6, 5, 4))[::-2, :, 1:].swapaxes(0, 1)
    y = np.broadcast_to(x[0], x.shape)
    assert lb.compare(x, y) == lb.compare(x.copy(), y.copy())
    assert lb.compare(x, y).first.position == (1, 0, 0)


def test_scalars_and_empty_arrays():
    assert compare(1, 1).count == 1
    assert compare(2, 1).first == lb.Difference((), 2, 1, 2**23)
    empty = compare(np.zeros((3, 0)), np.zeros((3, 0)))
    assert (empty.equal, empty.count, empty.differing_share, empty.first) == (True, 0, 0, None)


@given(st.data(), st.sampled_from([16, 32, 64]), arrays.array_shapes(min_dims=1, max_side=4))
def test_against_numpy(data, width, shape):
    values = arrays.arrays(f"float{width}", shape, elements=st.floats(-1024, 1024, width=width))
    actual, other = data.draw(values), data.draw(values)
    expected = np.where(data.draw(arrays.arrays(bool, shape)), actual, other)

    def place(x):
        return abs(x).view(f"int{width}").astype(object) * np.where(np.signbit(x), -1, 1)

    ulps = abs(place(actual) - place(expected)).astype(np.float64)
    differs = actual.view(f"int{width}") != expected.view(f"int{width}")
    error = abs(actual.astype(np.float64) - expected)
    found = lb.compare(actual, expected)
    assert (found.differing, found.max_ulps) == (differs.sum(), ulps.max())
    assert found.zero_sign_mismatches == (differs & (ulps == 0)).sum()
    assert found.max_abs_error == error.max()
    if differs.any():
        assert found.first.position == tuple(np.argwhere(differs)[0])
        assert found.worst.position == tuple(np.argwhere(differs & (ulps == ulps.max()))[0])
    if (norm := math.hypot(*expected.flat)) > 1e-100:
        assert found.rel_l2_error == pytest.approx(math.hypot(*error.flat) / norm, rel=1e-12)


def test_tensors_and_arrays_mix():
    case = cases.rope(tokens=3)
    tensor = cases.to_torch(case)["q"].requires_grad_()
    lb.assert_bit_equal(tensor, case["q"])
    assert lb.compare(case["q"], -tensor).differing_share == 1


ONE = np.ones(2, np.float32)


def test_the_assert_form_says_where_and_by_how_much():
    actual = np.array([[1, 1 + 2.0**-23], [1, 2]], np.float32)
    with pytest.raises(AssertionError) as raised:
        lb.assert_bit_equal(actual, np.ones_like(actual), name="state")
    assert str(raised.value).splitlines() == [
        "state: 2 of 4 float32 elements differ (50%)",
        "  first at [0, 1]: got 1.00000012, expected 1 (1 ULP)",
        "  worst at [1, 1]: got 2, expected 1 (8388608 ULP)",
        "  1 are off by 1 ULP; relative L2 error 0.5, largest absolute error 1",
    ]


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        (ONE, ONE.astype(np.float64), "dtypes differ: got float32, expected float64"),
        (ONE, ONE[None], r"shapes differ: got \[2\], expected \[1, 2\]"),
        ((ONE,), (ONE, ONE), "got 1 results, expected 2"),
        ((ONE, None), (ONE, ONE), r"result\[1\]: only one side is None"),
        ((None, ONE), (None, -ONE), r"result\[1\]: 2 of 2"),
        (0 * ONE, -0.0 * ONE, "only in the sign of zero"),
    ],
)
def test_the_assert_form_refuses_every_other_difference(actual, expected, message):
    with pytest.raises(AssertionError, match=message):
        lb.assert_bit_equal(actual, expected)


@pytest.mark.parametrize(
    ("actual", "expected", "error", "message"),
    [
        (ONE, ONE[:1], ValueError, r"actual: got shape \[2\], wanted \[1\]"),
        (ONE, ONE.astype(np.int32), TypeError, "expected: got int32"),
        ([1.0, 1.0], ONE, TypeError, "actual: got list"),
    ],
)
def test_bad_input_is_named(actual, expected, error, message):
    with pytest.raises(error, match=message):
        lb.compare(actual, expected)
