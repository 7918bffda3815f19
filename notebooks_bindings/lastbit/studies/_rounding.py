"""RoPE: what each rounding recipe does to the bits."""

import itertools
from functools import partial

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from lastbit import _core, cases, oracle
from lastbit._base.arrays import Array
from lastbit._base.compare import ULP_BUCKETS, compare
from lastbit._base.progress import Progress
from lastbit._base.tabular import Row, listed, percent
from lastbit._ops.rope.call import rope
from lastbit._ops.spec import DTYPES

from . import _kernel, _plot
from ._shared import (
    KERNEL,
    PRECISIONS,
    CaseLike,
    Inputs,
    distinct,
    inputs_of,
    select,
    shapes,
    steps,
    with_defaults,
    worst,
)
from ._study import Study, study

RECIPES = _core.choices["rounding"]


def _flat(result: tuple[Array, ...], inputs: Inputs) -> Array:
    """The rotated q and k as one array in q's dtype, so that all recipes can be compared."""
    return np.concatenate([x.astype(inputs["q"].dtype).ravel() for x in result if x is not None])


def _run(inputs: Inputs, rounding: str) -> tuple[Array, ...]:
    keywords: Inputs = inputs | {"rounding": rounding}
    return rope(**keywords)


def _truth(inputs: Inputs) -> Array:
    result = oracle.rope(**inputs, progress=False)
    return np.concatenate([x.ravel() for x in result if x is not None])


@study
def rope_rounding(
    case: CaseLike | None = None,
    *,
    kernel: _kernel.Kernel = None,
    seed: int = 0,
    progress: Progress = True,
) -> Study:
    """ULP histograms of `lastbit.rope`'s roundings, and the share on which each pair differs.

    Without a case it takes random inputs in BF16, FP16 and FP32, and `kernel` gets the first
    that it does not rule out.
    """
    if case is None:
        settings = _kernel.fitting("rope", kernel)
        settings |= {"tokens": 512, "seed": seed}
        dtypes = dict.fromkeys([settings.pop("dtype"), *DTYPES])
        sets = [cases.rope(**settings, dtype=dtype) for dtype in dtypes]
        settings = with_defaults(cases.rope, settings) | {"dtype": list(dtypes)}
        source = "random, with tables in the dtype of q and k"
    else:
        sets = [inputs_of("rope", case)]
        settings, source = {"case": shapes(sets[0])}, "your case"
    errors, histograms, pairs = [], [], []
    for inputs in steps(sets, progress, "RoPE rounding"):
        true = _truth(inputs)
        results = {name: _run(inputs, name) for name in RECIPES}
        results |= _kernel.results("rope", kernel if inputs is sets[0] else None, inputs)
        found = {name: _flat(result, inputs) for name, result in results.items()}
        dtype = PRECISIONS[inputs["q"].dtype.name].name
        for name, x in found.items():
            versus, key = compare(x, true), {"dtype": dtype, "recipe": name}
            histograms.append(key | dict(zip(ULP_BUCKETS, versus.histogram, strict=True)))
            errors.append(
                key
                | {"misrounded_share": versus.differing_share}
                | {"max_ulps": versus.max_ulps, "error": versus.rel_l2_error}
            )
        for a, b in itertools.combinations(found, 2):
            share = compare(found[a], found[b]).differing_share
            pairs.append({"dtype": dtype, "recipe": a, "other": b, "differing_share": share})
    return Study(
        "RoPE: rounding recipes",
        _finding(errors, pairs, sets[0].get("rounding", "step")),
        f"The inputs are {source}. Each recipe computes x cos + z sin: step, as most HF models, "
        "rounds both products and the sum; wide works in FP32 and rounds at the end; addcmul and "
        "fma leave the sine's product unrounded, and their _cos forms the cosine's; complex is "
        "torch's complex64 product; once rounds the exact sum. Results are cast to the dtype of "
        "q, and distances are from the oracle, rounded once. Large ones arise where the two "
        "products cancel.",
        settings,
        {"errors": errors, "histograms": histograms, "pairs": pairs},
        {
            "Distance from the correctly rounded result": partial(_draw_histograms, histograms),
            "Share of the results on which two recipes differ": partial(_draw_pairs, pairs),
        },
    )


def _finding(errors: list[Row], pairs: list[Row], recipe: str) -> str:
    own = select(errors, recipe=recipe)[0]
    pairs = select(pairs, dtype=own["dtype"])
    whose = "HF's usual" if recipe == "step" else "your model's"
    start = (
        f"In {own['dtype']}, {whose} recipe ({recipe}) misses the correctly rounded result in "
        f"{percent(own['misrounded_share'])} of the elements"
    )
    yours = select(pairs, other=KERNEL)
    if not yours:
        widest = worst(pairs, "differing_share")
        return (
            f"{start}, and two sound recipes differ in up to {percent(widest['differing_share'])} "
            f"({widest['recipe']} and {widest['other']})."
        )
    least = min(row["differing_share"] for row in yours)
    nearest = listed(row["recipe"] for row in select(yours, differing_share=least))
    if least == 0:
        return f"{start}, and your kernel has the very bits of {nearest}."
    return (
        f"{start}, and your kernel is none of the recipes: it differs in {percent(least)} at best."
    )


def _draw_histograms(rows: list[Row]) -> Figure:
    recipes, dtypes = distinct(rows, "recipe"), distinct(rows, "dtype")
    figure, panels = _plot.panels(3, 3, 6.6, sharey=True)
    ends = [x.rpartition("-")[2] for x in ULP_BUCKETS[:-1]] + ["\N{INFINITY}"]
    width = 0.8 / len(dtypes)
    for axes, recipe in zip(panels, recipes, strict=False):
        for index, row in enumerate(select(rows, recipe=recipe)):
            counts = np.array([row[bucket] for bucket in ULP_BUCKETS])
            x = np.arange(len(counts)) + (index - (len(dtypes) - 1) / 2) * width
            colour = _plot.COLOURS[(0, 4, 3)[index]]
            axes.bar(x, 100 * counts / counts.sum(), width, color=colour, label=row["dtype"])
        axes.set(title=recipe, yscale="log", ylim=(30 / counts.sum(), 150))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.set_xticks(range(len(ends)), ends, size=7.5)
        axes.minorticks_off()
    for axes in panels[len(recipes) :]:
        axes.remove()
    for axes in panels[: len(recipes)][-3:]:
        axes.set_xlabel("distance (ULPs, up to)")
    for axes in panels[::3]:
        axes.set_ylabel("elements (%)")
    _plot.legend(figure)
    return figure


def draw_panel(axes: Axes, rows: list[Row], top: float) -> AxesImage:
    """The lower triangle of the pairs."""
    across, down = distinct(rows, "recipe"), distinct(rows, "other")
    shares = {(row["recipe"], row["other"]): 100 * row["differing_share"] for row in rows}
    cells = [[shares.get((a, b), np.nan) for a in across] for b in down]
    image = _plot.heatmap(axes, cells, (across, down), Normalize(0, top), _whole_percent)
    axes.set_xticks(range(len(across)), across, rotation=40, ha="right", rotation_mode="anchor")
    axes.spines[:].set_visible(False)
    return image


def _whole_percent(x: float) -> str:
    return "<1" if 0 < x < 1 else f"{x:.0f}"


def _draw_pairs(rows: list[Row]) -> Figure:
    dtypes = distinct(rows, "dtype")
    figure, panels = _plot.panels(1, len(dtypes), 3.8)
    figure.set_figwidth(min(6.0 * len(dtypes), 11))
    top = max(100 * worst(rows, "differing_share")["differing_share"], 1)
    for axes, dtype in zip(panels, dtypes, strict=True):
        image = draw_panel(axes, select(rows, dtype=dtype), top)
        axes.set(title=dtype, xlabel="recipe")
    panels[0].set_ylabel("other recipe")
    figure.colorbar(image, ax=panels, label="elements that differ (%)", pad=0.015)
    return figure
