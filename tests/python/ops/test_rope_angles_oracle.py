"""The oracles for RoPE's frequencies, tables and rotation, against mpmath."""

import mpmath
import numpy as np
import pytest
from mpmath import mpf

import lastbit as lb
from lastbit._ops.tables.call import rope_frequencies
from rope_configs import SPELLINGS

POSITIONS = np.array([[0, 1, -7, 4095], [262143, 10**7 + 1, 2**24 + 1, 3]])
BASE = {"head_dim": 12, "rope_theta": 5e4, "max_position_embeddings": 4096}
ORIGINAL = {"original_max_position_embeddings": 512}
FACTORS = {"short_factor": [1, 1.1, 1.2, 1.3, 1.4, 1.5], "long_factor": [1, 2, 3, 5, 7, 11]}
SCALINGS = {
    "default": {},
    "linear": {"factor": 3.0},
    "dynamic": {"factor": 1.7},
    "yarn": {"factor": 8.0, "mscale": 1.0, "mscale_all_dim": 0.7, **ORIGINAL},
    "longrope": {**FACTORS, **ORIGINAL},
    "llama3": {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 20.0, **ORIGINAL},
    "proportional": {"factor": 2.5, "partial_rotary_factor": 0.5},
}


@pytest.fixture(autouse=True)
def _many_bits():
    with mpmath.workprec(700):
        yield


def config_of(kind, **more):
    return {**BASE, "rope_parameters": {"rope_type": kind, **SCALINGS[kind], **more}}


def true_spectrum(kind):
    """The frequencies and the attention factor of `config_of(kind)` at POSITIONS."""
    theta, growth = mpf(50000), mpmath.log(8)
    if kind == "dynamic":
        factor = mpf(1.7)
        theta *= (factor * (int(POSITIONS.max()) + 1) / 4096 - (factor - 1)) ** (mpf(12) / 10)
    plain = [theta ** (-mpf(i) / 6) for i in range(6)]

    def blend(kept):
        kept = [min(max(w, 0), 1) for w in kept]
        return [f * w + f / 8 * (1 - w) for f, w in zip(plain, kept, strict=True)]

    if kind == "yarn":
        low, high = (6 * mpmath.log(512 / (2 * mpmath.pi * r), theta) for r in (32, 1))
        low, high = mpmath.floor(low), mpmath.ceil(high)
        gain = (1 + growth / 10) / (1 + growth / 10 * mpf(0.7))
        return blend((high - i) / (high - low) for i in range(6)), gain
    if kind == "longrope":
        slowed = [f / e for f, e in zip(plain, FACTORS["long_factor"], strict=True)]
        return slowed, mpmath.sqrt(1 + growth / mpmath.log(512))
    if kind == "llama3":
        return blend((512 * f / (2 * mpmath.pi) - 1) / 19 for f in plain), 1
    if kind == "proportional":
        return [f / 2.5 for f in plain[:3]] + [mpf(0)] * 3, 1
    return [f / 3 for f in plain] if kind == "linear" else plain, 1


def true_tables(frequencies, gain):
    angles = POSITIONS.astype(object)[..., None] * np.array(frequencies, dtype=object)
    return [gain * np.vectorize(f, otypes=[object])(angles) for f in (mpmath.cos, mpmath.sin)]


def rounded(values, bits=53, dtype=np.float64):
    with mpmath.workprec(bits):
        return np.vectorize(lambda x: float(+mpf(x)))(values).astype(dtype)


@pytest.mark.parametrize("precision", [113, 256, 512])
@pytest.mark.parametrize("kind", SCALINGS)
def test_wide_results_are_correctly_rounded(kind, precision):
    frequencies, gain = true_spectrum(kind)
    config, length = config_of(kind), int(POSITIONS.max()) + 1
    lb.assert_bit_equal(
        lb.oracle.rope_frequencies(config, seq_len=length, precision=precision),
        rounded(frequencies),
    )
    tables = lb.oracle.rope_tables(config, POSITIONS, layout="pair", precision=precision)
    for table, true in zip(tables, true_tables(frequencies, gain), strict=True):
        np.testing.assert_array_equal(table, rounded(true))


@pytest.mark.parametrize("kind", SCALINGS)
def test_double_loses_nothing_at_long_positions_and_knows_its_error(kind):
    estimate = lb.oracle.rope_tables(config_of(kind), POSITIONS, layout="pair", estimate_error=True)
    for table, error, true in zip(*estimate, true_tables(*true_spectrum(kind)), strict=True):
        missed = rounded(abs(table.astype(object) - true))
        assert 0 < missed.max() < 2**-50
        np.testing.assert_allclose(error, missed, rtol=0, atol=1e-24)


@pytest.mark.parametrize("precision", [113, 256, 512])
def test_every_precision_has_its_bits(precision):
    estimate = lb.oracle.rope_tables(
        config_of("llama3"), POSITIONS, precision=precision, estimate_error=True
    )
    assert 2.0**-precision < estimate.error[0].max() < 2.0 ** (32 - precision)


def test_a_given_inv_freq_is_exact():
    inv_freq, _ = rope_frequencies(config_of("yarn"))
    true = true_tables([mpf(float(f)) for f in inv_freq], true_spectrum("yarn")[1])
    tables = lb.oracle.rope_tables(config_of("yarn"), POSITIONS, "float32", inv_freq=inv_freq)
    for table, half in zip(tables, true, strict=True):
        np.testing.assert_array_equal(table, np.tile(rounded(half, 24, np.float32), 2))


@pytest.mark.parametrize(
    ("precision", "bits", "dtype"), [(113, 53, "float64"), (53, 11, "float16")]
)
def test_rotation_rounds_once(precision, bits, dtype):
    q, k = np.split(np.random.default_rng(1).normal(size=(2, 3, 4, 16)).astype("f4"), [2], axis=1)
    cos, sin = (table[:, None] for table in true_tables(*true_spectrum("yarn")))
    results = lb.oracle.rope_exact_angles(
        q, k, config_of("yarn"), POSITIONS, precision=precision, dtype=dtype
    )
    for x, result in zip((q, k), results, strict=True):
        low, high, rest = np.split(x.astype(float).astype(object), [6, 12], axis=-1)
        true = np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)
        lb.assert_bit_equal(result, rounded(true, bits, dtype))


@pytest.mark.parametrize(
    "recipe",
    [
        {"pairing": "adjacent", "rotated": "back", "table": "pair"},
        {"pairing": "adjacent_to_half", "negate_sin": True, "table": "pair"},
        {"table": "doubled"},
    ],
)
@pytest.mark.parametrize("shape", [(3, 2, 4), (1, 4), (4,)])
def test_rotation_is_rope_of_the_tables(recipe, shape):
    rng = np.random.default_rng(2)
    config = config_of("longrope", mrope_section=[2, 3, 1])
    positions, q = rng.integers(0, 10**6, shape), rng.normal(size=(2, 4, 3, 14))
    tables = lb.oracle.rope_tables(config, positions, layout="pair")
    expected, _ = lb.oracle.rope(q, None, *tables, -2, **recipe)
    (actual, k), (error, _) = lb.oracle.rope_exact_angles(
        q, None, config, positions, -2, estimate_error=True, **recipe
    )
    assert k is None
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-14)
    assert 0 < error.max() < 1e-14


@pytest.mark.parametrize("name", SPELLINGS)
def test_the_oracle_and_the_twin_mean_the_same(name):
    config = SPELLINGS[name]
    layers = {"deepseek_v4": "compress"}
    options = {"layer_type": layers.get(name, "full_attention")}
    positions = np.random.default_rng(3).integers(0, 8, (3, 1, 4) if "M-" in name else 4)
    for seq_len in (8, 10**6):
        true = lb.oracle.rope_frequencies(config, seq_len=seq_len, **options)
        twin, _ = rope_frequencies(config, seq_len=seq_len, **options)
        np.testing.assert_allclose(twin, true, rtol=2**-18, atol=0)
        np.testing.assert_allclose(
            lb.rope_tables(config, positions, seq_len=seq_len, **options),
            lb.oracle.rope_tables(config, positions, seq_len=seq_len, **options),
            rtol=0,
            atol=2**-19,
        )


def test_bad_arguments_are_named():
    q = np.zeros((2, 1, 4, 12))
    with pytest.raises(ValueError, match=r"k: got shape \[2, 1, 4, 8\], wanted a head size of at"):
        lb.oracle.rope_exact_angles(q, q[..., :8], BASE, POSITIONS)
    with pytest.raises(ValueError, match=r"positions: got shape \[2, 3\]"):
        lb.oracle.rope_exact_angles(q, None, BASE, POSITIONS[:, :3])
    with pytest.raises(ValueError, match="position_ids: got 9007199254740993"):
        lb.oracle.rope_tables(BASE, [2**53 + 1])
    with pytest.raises(ValueError, match="precision: got 64"):
        lb.oracle.rope_frequencies(BASE, precision=64)


def test_no_tokens():
    q = np.zeros((2, 1, 0, 12))
    assert lb.oracle.rope_exact_angles(q, q, BASE, POSITIONS[:, :0])[1].shape == q.shape
    assert lb.oracle.rope_tables(BASE, [], estimate_error=True).error[1].shape == (0, 12)
