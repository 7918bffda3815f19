"""RoPE: the error of the angles against position."""

import math
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from lastbit import cases, oracle
from lastbit._base.arrays import Array
from lastbit._base.progress import Progress
from lastbit._base.tabular import Row, listed, number
from lastbit._ops.tables.call import rope_frequencies
from lastbit._ops.tables.config import read_rope_config
from lastbit._ops.tables.hf_config import ConfigLike

from . import _plot
from ._shared import distinct, select, steps
from ._study import Study, study

QWEN3_5 = {"head_dim": 256, "partial_rotary_factor": 0.25, "rope_theta": 1e7}
OCTAVES = 20
SAMPLES = 1024  # positions in an octave that has more
NOTICEABLE = 0.1  # radians

# The significant bits of the frequency, of the position and of their product.
WAYS = {
    "FP32 angles": (24, 24, 24),
    "TF32 angles": (11, 11, 24),
    "BF16 angles": (8, 8, 8),
    "BF16 inv_freq": (8, 24, 24),
}


def rounded(x: Array, bits: int) -> Array:
    """Doubles to nearest even at that many significant bits."""
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(np.ldexp(fraction, bits)), exponent - bits)


def _positions(end: int, seed: int) -> Array:
    """Those from end / 2 up to end, or a sample of them."""
    if end // 2 <= SAMPLES:
        return np.arange(end // 2, end, dtype=np.float64)
    spots = cases.random((SAMPLES,), seed=seed, dtype="float64", distribution="uniform")
    return np.floor((1 + spots) * (end // 2))


@study
def rope_angles(
    config: ConfigLike | None = None,
    *,
    layer_type: str | None = None,
    seed: int = 0,
    progress: Progress = True,
) -> Study:
    """The worst error of an angle, position times frequency, at positions up to 2^20.

    Args:
        config, layer_type: As in `lastbit.rope_tables`; Qwen3.5's settings by default.
    """
    source = "Qwen3.5's" if config is None else "your config's"
    config = QWEN3_5 if config is None else config
    parameters = read_rope_config(config, layer_type)
    rows, peaks = [], dict.fromkeys(WAYS, 0.0)
    for end in steps([2**i for i in range(1, OCTAVES + 1)], progress, "RoPE angles"):
        positions = _positions(end, seed)[:, None]
        own = rope_frequencies(config, layer_type=layer_type, seq_len=end)[0].astype(np.float64)
        true = positions * oracle.rope_frequencies(config, layer_type=layer_type, seq_len=end)
        for name, (frequency, position, product) in WAYS.items():
            angles = rounded(rounded(positions, position) * rounded(own, frequency), product)
            peaks[name] = max(peaks[name], float(np.abs(angles - true).max()))
            rows.append({"arithmetic": name, "positions": end, "error_in_radians": peaks[name]})
    summary = [_summary(select(rows, arithmetic=name)) for name in WAYS]
    return Study(
        "RoPE: angles against position",
        f"{_finding(summary)} Past position {2 * SAMPLES:,}, these are of a sample of positions.",
        f"The frequencies are {source}: rope_type {parameters.rope_type}, theta "
        f"{parameters.rope_theta:,.10g}, {parameters.width} lanes. FP32 is HF's own arithmetic. "
        "TF32 rounds the position and the frequency, as a matrix product with TF32 on may; BF16 "
        "rounds both and their product; a BF16 inv_freq is what model.to(torch.bfloat16) leaves. "
        "Each point is the worst over all frequencies and all earlier positions, of which up to "
        f"{SAMPLES:,} are drawn from each octave. Past pi the rotation is arbitrary.",
        {"config": parameters._asdict(), "layer_type": layer_type, "seed": seed}
        | {"positions": 2**OCTAVES, "samples": SAMPLES},
        {"summary": summary, "errors": rows},
        {"Worst error of an angle, by sequence length": partial(_draw, rows)},
    )


def _summary(rows: list[Row]) -> Row:
    noticed = (row["positions"] for row in rows if row["error_in_radians"] > NOTICEABLE)
    return {
        "arithmetic": rows[0]["arithmetic"],
        "worst_error_in_radians": rows[-1]["error_in_radians"],
        "noticeable_within_positions": next(noticed, None),
    }


def _finding(summary: list[Row]) -> str:
    own, *others = summary
    soon = [
        f"{row['noticeable_within_positions']:,} positions with {row['arithmetic']}"
        for row in others
        if row["noticeable_within_positions"]
    ]
    return (
        f"HF's FP32 angles are off by up to {number(own['worst_error_in_radians'])} rad within "
        f"{2**OCTAVES:,} positions, and "
    ) + (
        f"the error passes {NOTICEABLE} rad within {listed(soon)}."
        if soon
        else f"no narrower arithmetic passes {NOTICEABLE} rad."
    )


def _draw(rows: list[Row]) -> Figure:
    figure, [axes] = _plot.panels(1, 1, 4.2)
    _plot.lines(axes, rows, "positions", "error_in_radians", "arithmetic")
    axes.axhline(math.pi, label="\N{GREEK SMALL LETTER PI}: half a turn", **_plot.GUIDE)
    axes.axhline(NOTICEABLE, label=f"{NOTICEABLE} rad", color=_plot.GUIDE["color"], linestyle=":")
    axes.set(yscale="log", ylabel="worst angle error (radians)")
    _plot.doubling_axis(axes, "sequence length (positions)", distinct(rows, "positions")[1::2])
    axes.grid(color=_plot.GRID)
    _plot.legend(figure)
    return figure
