"""The sections on a user's case files: their errors, and their places on the studies' maps."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lastbit import cases, simulate
from lastbit._base.arrays import Array
from lastbit._base.compare import compare
from lastbit._base.tabular import Row, listed, number, percent
from lastbit._ops.rope.call import rope
from lastbit.studies import Study, _inverse, _kernel, _map, _plans, _plot, _rounding
from lastbit.studies._kernel import Kernel
from lastbit.studies._shared import KERNEL, Inputs, distinct, inputs_of, select, steps, worst

CHUNK = 64
PRECISIONS = ("float32", "bfloat16")


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """What goes wrong in the block names the file."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path}: {error}") from error


@contextmanager
def opened(path: Path) -> Iterator[tuple[str, Inputs]]:
    case = cases.load(path)
    with naming(path):
        yield case.label or path.name, inputs_of(case.op, case)


def try_out(op: str, inputs: Inputs, kernel: Kernel) -> None:
    """Raises at once what the case's section would raise."""
    if op == "rope":
        rope(**inputs)
    elif op == "tri_inverse":
        simulate.tri_inverse(**inputs)
    else:
        _plans.run(inputs := _plans.first_tokens(inputs, CHUNK), {})
    _kernel.results(op, kernel, inputs)


def _count(paths: Sequence[Path], kind: str) -> str:
    return f"your {len(paths)} {kind} cases" if len(paths) > 1 else f"your {kind} case"


def rope_cases(paths: Sequence[Path], kernel: Kernel) -> Study:
    rows = []
    for index, path in enumerate(steps(paths, True, "your RoPE cases"), 1):
        with opened(path) as (name, inputs):
            true = _rounding.truth(inputs)
            results = {"HF eager": rope(**inputs), "once": _rounding.run(inputs, "once")}
            results |= _kernel.results("rope", kernel, inputs)
        found = {recipe: _rounding.flat(x, inputs) for recipe, x in results.items()}
        for recipe, x in found.items():
            versus = compare(x, true)
            rows.append(
                {"number": index, "case": name, "recipe": recipe, "error": versus.rel_l2_error}
                | {"misrounded_share": versus.differing_share}
                | {"differing_share": compare(x, found["HF eager"]).differing_share}
            )
    peak = worst(select(rows, recipe=KERNEL if kernel else "once"), "differing_share")
    return Study(
        "Your cases: RoPE",
        f"On {_count(paths, 'RoPE')}, {KERNEL if kernel else 'a kernel that rounds once'} differs "
        + (
            f"from HF eager in up to {percent(peak['differing_share'])} of the elements "
            f"({peak['case']})."
            if peak["differing_share"]
            else "from HF eager in no bit."
        ),
        "HF eager is lastbit.rope with the case's recipe. The misrounded share is against the "
        "oracle, rounded once, and the differing share is against HF eager.",
        {"files": list(map(str, paths))},
        {"errors": rows},
        {"Error of each case, and the share of it that is not eager's": partial(_draw_rope, rows)},
    )


def _by_case(axes: Axes, rows: list[Row], y: str, by: str, hold: Any) -> None:
    _plot.lines(axes, rows, "number", y, by, hold, linestyle="")
    axes.locator_params(axis="x", integer=True, min_n_ticks=1)
    axes.set_xlabel("case (its number in the table)")


def _draw_rope(rows: list[Row]) -> Figure:
    figure, (errors, bits) = _plot.panels(1, 2, 3.4)
    hold = _plot.log_axis(errors, "y", _plot.ERROR, _plot.column(rows, "error"))
    _by_case(errors, rows, "error", "recipe", hold)
    _by_case(bits, rows, "differing_share", "recipe", lambda shares: 100 * np.array(shares))
    bits.set_ylabel("not HF eager's bits (%)")
    _plot.legend(figure)
    return figure


def places(inputs: Inputs) -> list[Row]:
    """Each value head's place on the map; none if there is no second key, or no finite one."""
    keys = inputs["k"][0].astype(np.float64)
    if (count := len(keys)) < 2:
        return []
    with np.errstate(all="ignore"):
        units = keys / np.maximum(np.linalg.norm(keys, axis=-1, keepdims=True), 1e-30)
        own_products = np.square(units).sum((0, 2))
        similarities = (np.square(units.sum(0)).sum(-1) - own_products) / (count * (count - 1))
    decays = -inputs["g"][0].astype(np.float64).mean(0)
    similarities = np.repeat(similarities, len(decays) // len(similarities))
    return [
        {"head": head, "similarity": float(similarity), "decay": float(decay)}
        for head, (similarity, decay) in enumerate(zip(similarities, decays, strict=True))
        if np.isfinite(similarity) and not np.isnan(decay)
    ]


def gdn_cases(paths: Sequence[Path], kernel: Kernel, base: Study) -> Study:
    rows, heads = [], []
    for index, path in enumerate(steps(paths, True, "your GDN cases"), 1):
        with opened(path) as (name, whole):
            inputs = _plans.first_tokens(whole, _map.TOKENS)
            true = _plans.truth(inputs)
            results = {label: _plans.run(inputs, plan) for label, plan in _map.PLANS.items()}
            results |= _kernel.results("gated_delta_rule", kernel, inputs)
        origin = {"number": index, "case": name}
        heads += [origin | place for place in places(inputs)]
        rows += [origin | {"plan": x} | _plans.errors(y, true) for x, y in results.items()]
    peaks = [worst(select(rows, plan=plan), "state_error") for plan in distinct(rows, "plan")]
    finding = f"On {_count(paths, 'GDN')}, the state error peaks at " + listed(
        f"{number(row['state_error'])} ({row['plan']})" for row in peaks
    )
    plots = {"Error of each case": partial(_draw_gdn, rows)}
    tables = {"peaks": peaks, "errors": rows}
    if heads:
        top = worst(heads, "similarity")
        finding += (
            f"; key similarity reaches {number(top['similarity'])} in head {top['head']} of "
            f"{top['case']}"
        )
        on_map = partial(_map.draw, base.tables["errors"], heads)
        plots = {"Your heads, as dots on the map of the state's error": on_map} | plots
        tables["heads"] = heads
    return Study(
        "Your cases: GDN",
        finding + ".",
        f"Each case is measured on up to {_map.TOKENS} tokens from the start of its first "
        "sequence, as the map is; lastbit.studies.what_if(case=...) takes a whole one. A head's "
        "similarity is the mean cosine between two of those keys. A head beyond the map sits on "
        "its outermost cells, and a case of one token has no place on it. A kernel's output "
        "includes its cast to the inputs' dtype, and the plans' outputs do not.",
        {"files": list(map(str, paths)), "tokens": _map.TOKENS},
        tables,
        plots,
    )


def _draw_gdn(rows: list[Row]) -> Figure:
    figure, panels = _plot.panels(1, 2, 3.6)
    scale = _plot.column(rows, "output_error") + _plot.column(rows, "state_error")
    for axes, y, title in zip(panels, ("output", "state"), ("Output", "Final state"), strict=True):
        _by_case(axes, rows, f"{y}_error", "plan", _plot.log_axis(axes, "y", _plot.ERROR, scale))
        axes.set_title(title)
    _plot.legend(figure)
    return figure


def _matrices(inputs: Inputs) -> Array:
    if "l" in inputs:
        return inputs["l"].reshape(-1, *inputs["l"].shape[-2:]).astype(np.float32)
    start = _plans.first_tokens(inputs, _map.TOKENS)
    return simulate.gated_delta_rule_stages(**start)["l"].reshape(-1, CHUNK, CHUNK)


def inverse_cases(paths: Sequence[Path], kernel: Kernel, base: Study) -> Study:
    rows = []
    for path in steps(paths, True, "your matrices"):
        with opened(path) as (name, inputs):
            measured = _inverse.measure(_matrices(inputs), PRECISIONS, kernel)
            rows += [{"case": name} | row for row in measured]
    wide = select(rows, precision="FP32")
    peaks = [worst(select(wide, method=method), "error") for method in distinct(wide, "method")]
    background = select(base.tables["errors"], size=CHUNK)
    return Study(
        "Your cases: the inverse",
        "On your matrices the error in FP32 peaks at "
        + listed(f"{number(row['error'])} ({row['method']})" for row in peaks)
        + ".",
        f"The matrices are those of your inverse cases, and of every head and chunk of {CHUNK} in "
        f"the first {_map.TOKENS} tokens of your GDN cases. A filled point is the matrix of one "
        "case that a method inverts worst. The pale points and the bound are the inverse study's, "
        f"at n = {CHUNK}.",
        {"files": list(map(str, paths)), "tokens": _map.TOKENS},
        {"peaks": peaks, "errors": rows},
        {
            "Your matrices among the study's, by condition": partial(
                _inverse.draw_conditions, background, rows
            )
        },
    )
