import math
import zlib

import numpy as np
import pytest

import lastbit as lb
from exact import DTYPES, rounded
from lastbit import cases

GOLDEN_RATIO = 0x9E3779B97F4A7C15


def split_mix(state):
    """The outputs of SplitMix64, after that of the state itself."""
    while True:
        z = state
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            z = (z ^ z >> shift) * factor % 2**64
        yield z
        state = (state + GOLDEN_RATIO) % 2**64


def draws(count, seed, stream, distribution):
    key = next(split_mix(zlib.crc32(stream.encode()) * 2**32 + seed))
    words = split_mix(key)
    next(words)
    for _, word in zip(range(count), words, strict=False):
        if distribution == "uniform":
            yield (word >> 11) / 2**53
        else:
            centred = sum((word >> shift) % 2**16 - 32767.5 for shift in (0, 16, 32, 48))
            dither = (word * GOLDEN_RATIO % 2**64 >> 32) / 2**32 - 0.5
            yield (centred + dither) * (math.sqrt(3) / 2**16)


def test_the_reference_is_split_mix_64():
    words = split_mix(0)
    assert [next(words) for _ in range(3)] == [0, 0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("distribution", ["uniform", "bell"])
@pytest.mark.parametrize(("seed", "stream"), [(0, ""), (7, "q"), (2**32 - 1, "shared k")])
def test_the_stream_follows_its_definition(seed, stream, distribution, dtype):
    source = {"seed": seed, "stream": stream, "distribution": distribution}
    expected = np.array([0.1 - 2.7 * x for x in draws(105, **source)]).reshape(3, 5, 7)
    if dtype != "float64":
        expected = rounded(expected.astype(np.float32).tolist(), dtype)
    got = cases.random((3, 5, 7), **source, dtype=dtype, scale=-2.7, shift=0.1)
    lb.assert_bit_equal(got, expected)


def test_the_shape_only_arranges_the_stream():
    flat = cases.random((120_000,))
    lb.assert_bit_equal(cases.random((400, 300)).ravel(), flat)
    assert cases.random(()) == flat[0]
    assert cases.random((2, 0)).shape == (2, 0)


def test_the_distributions_are_as_stated():
    bell, other = (cases.random((100_000,), stream=name) for name in "qk")
    assert (bell.mean(), bell.var(), (bell * other).mean()) == pytest.approx((0, 1, 0), abs=0.02)
    assert abs(bell).max() < 3.47
    uniform = cases.random((100_000,), distribution="uniform", dtype="float64")
    counts, _ = np.histogram(uniform, 10, (0, 1))
    assert counts.sum() == uniform.size
    assert counts == pytest.approx(10_000, rel=0.05)


@pytest.mark.parametrize(
    "generate", [cases.rope, cases.gated_delta_rule, cases.tri_inverse, cases.causal_conv1d]
)
def test_a_seed_decides_every_array_and_the_op_takes_the_case(generate):
    case, again, other = generate(seed=1), generate(seed=1), generate(seed=2)
    for name, x in case.items():
        if isinstance(x, np.ndarray):
            lb.assert_bit_equal(x, again[name])
            assert lb.compare(x, other[name]).differing_share > 0.4
    getattr(lb, generate.__name__)(**case)


@pytest.mark.parametrize(
    ("angles", "entries"),
    [("halves", [0, 1, 0, 1]), ("doubled", [0, 0, 1, 1]), ("pairs", [0, 1])],
)
def test_rope_tables_hold_angles_in_the_layout_asked_for(angles, entries):
    lanes, case = (cases.rope(rotary_size=4, dtype="float64", angles=x) for x in ("lanes", angles))
    lb.assert_bit_equal(case["cos"], lanes["cos"][..., entries])
    assert case["cos"] ** 2 + case["sin"] ** 2 == pytest.approx(1, abs=1e-15)
    assert case["q"].swapaxes(1, 2).flags.c_contiguous


def test_the_knobs_of_the_rule_and_the_inverse():
    knobs = {"similarity": 0.9, "beta_range": (1.5, 2), "dtype": "float32"}
    case = cases.gated_delta_rule(tokens=500, decay=0.3, magnitude=5, l2norm=False, **knobs)
    keys = case["k"][0, :, 0]
    norms = np.linalg.norm(keys, axis=1)
    assert norms.mean() == pytest.approx(1, abs=0.2)
    assert (keys @ keys.T / np.outer(norms, norms)).mean() == pytest.approx(0.9, abs=0.03)
    assert (case["g"].mean(), case["v"].std()) == pytest.approx((-0.3, 5), rel=0.05)
    assert 1.5 <= case["beta"].min() < case["beta"].max() <= 2
    l = cases.tri_inverse(size=8, similarity=1, beta_range=(2, 2))["l"]
    assert l == pytest.approx(np.tril(np.full_like(l, 2), -1))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"seed": -1}, ValueError, "seed: got -1"),
        ({"seed": 2**32}, ValueError, "seed: got 4294967296"),
        ({"seed": 1.5}, ValueError, "seed: got 1.5"),
        ({"distribution": "normal"}, ValueError, "distribution: got 'normal'"),
        ({"dtype": "int32"}, TypeError, "dtype: got 'int32'"),
    ],
)
def test_a_bad_stream_is_named(keywords, error, message):
    with pytest.raises(error, match=message):
        cases.random((2,), **keywords)


@pytest.mark.parametrize(
    ("generate", "name"),
    [(cases.rope, "angles"), (cases.rope, "unsqueeze_dim"), (cases.tri_inverse, "similarity")],
)
def test_a_bad_knob_is_named(generate, name):
    with pytest.raises(ValueError, match=f"{name}: got 3"):
        generate(**{name: 3})


@pytest.mark.parametrize("count", [-1, 2.5])
@pytest.mark.parametrize(
    ("generate", "name"),
    [
        (cases.rope, "rotary_size"),
        (cases.gated_delta_rule, "tokens"),
        (cases.tri_inverse, "size"),
        (cases.causal_conv1d, "width"),
    ],
)
def test_a_bad_size_is_named(generate, name, count):
    with pytest.raises(ValueError, match=f"{name}: got {count}, wanted an integer"):
        generate(**{name: count})
