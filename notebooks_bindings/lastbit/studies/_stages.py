"""GDN: the stage at which error enters."""

import math
from collections.abc import Mapping
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from lastbit import cases, oracle, simulate
from lastbit._base.arrays import Array, numpy_dtype
from lastbit._base.progress import Progress
from lastbit._base.tabular import Row, listed, number

from . import _plans, _plot
from ._plans import EAGER, Plan
from ._shared import KERNEL, CaseLike, error, head_errors, inputs_of, shapes, steps, with_defaults
from ._study import Study, study

CHUNK = 64
MARGIN = 10  # times eager's error at the same stage
LEAST = 2.0**-24  # eager's error counts as one FP32 rounding at least
PLANS: tuple[Plan, ...] = (
    _plans.OLD_EAGER,
    {"operands": "bfloat16"},
    {"accumulate": "float16"},
    {"inverse_method": "squaring"},
    {"state": "bfloat16"},
)


@study
def gdn_stages(
    *plans: Plan,
    case: CaseLike | None = None,
    dump: Mapping[str, Array] | None = None,
    seed: int = 0,
    progress: Progress = True,
) -> Study:
    """The error of each intermediate of the chunked rule, in chunks of 64.

    Args:
        plans: As in `what_if`, less `rule` and `chunk_size`. A few telling ones by default.
        dump: Your kernel's intermediates on `case`: any of the arrays of
            `lastbit.simulate.gated_delta_rule_stages`, in its layout, and "out", cast or not.
    """
    named = _plans.named(plans or (PLANS if dump is None else ()))
    for name, plan in named.items():
        if plan.get("rule") == "recurrent" or plan.get("chunk_size", CHUNK) != CHUNK:
            raise ValueError(f"plan: got {name}, wanted the chunked rule in chunks of {CHUNK}")
    if case is not None:
        inputs = inputs_of("gated_delta_rule", case)
        settings: Row = {"case": shapes(inputs)}
        source = "your case"
    elif dump is None:
        settings = {"tokens": 512, "similarity": 0.5, "decay": 0.01, "seed": seed}
        settings = with_defaults(cases.gated_delta_rule, settings)
        inputs = cases.gated_delta_rule(**settings)
        source = "{tokens} tokens of two heads of 128 in BF16, with key similarity {similarity} "
        source = (source + "and a mean g of -{decay}").format(**settings)
    else:
        raise ValueError("case: got None, wanted the inputs that gave the dump")

    true = oracle.gated_delta_rule_stages(**inputs) | {"out": _plans.truth(inputs)[0]}
    if dump is not None:
        _check(dump, true)
    measured = {}
    for name, plan in steps(list(named.items()), progress, "GDN by stage"):
        found = simulate.gated_delta_rule_stages(**inputs, **plan)
        measured[name] = _measure(found | {"out": _plans.run(inputs, plan)[0]}, true)
    if dump is not None:
        measured[KERNEL] = _measure(dump, true)
    rows, worst_heads = list[Row](), list[Row]()
    for name, (pooled, by_head) in measured.items():
        usual = {stage: np.maximum(x, LEAST) for stage, x in measured[EAGER][1].items()}
        if name == KERNEL and dump and "out" in dump:  # eager's would be cast as well
            usual["out"] = np.maximum(usual["out"], _cast_errors(true["out"], dump["out"]))
        excess = {stage: x / usual[stage] for stage, x in by_head.items()}
        stage = next((stage for stage, x in excess.items() if (x > MARGIN).any()), None)
        head = None if stage is None else int(np.nanargmax(excess[stage]))
        blank = {"plan": name} | dict.fromkeys(true)
        rows.append(blank | pooled | {"enters_at": stage, "head": head})
        worst_heads.append(blank | {stage: float(x.max()) for stage, x in by_head.items()})
    return Study(
        "GDN: where error enters",
        _finding(rows, max(worst_heads[0][stage] for stage in true)),
        f"The inputs are {source}. Stages run from left to right: the normalised q and k; gamma, "
        "the running sum of g; the matrices l and scores; u and w, which the inverse gives; "
        "delta = u - w S; the state after each chunk; and the output, before its cast. Error "
        f"enters at the first stage where a head has over {MARGIN} times HF eager's. A narrow "
        "state shows first in delta, which reads the state of the chunk before.",
        settings | {"plans": _plans.spelled(named)},
        {"errors": rows, "worst head": worst_heads},
        {"Error of each stage in its worst head": partial(_draw, worst_heads, list(true))},
    )


def _measure(found: Mapping[str, Array], true: Mapping[str, Array]) -> tuple[Row, dict[str, Array]]:
    """The error of each stage that was found, as a whole and head by head."""
    stages = [stage for stage in true if stage in found]
    by_head = {x: np.array(head_errors(found[x], true[x], 2 if x == "out" else 1)) for x in stages}
    return {stage: error(found[stage], true[stage]) for stage in stages}, by_head


def _cast_errors(true: Array, like: Array) -> list[float]:
    return head_errors(true.astype(numpy_dtype(like.dtype)), true, 2)


def _check(dump: Mapping[str, Array], true: Mapping[str, Array]) -> None:
    if not isinstance(dump, Mapping) or not dump:
        raise TypeError(f"dump: got {type(dump).__name__}, wanted a dict with a stage or more")
    for stage, x in dump.items():
        if stage not in true:
            raise ValueError(f"dump: got the stage {stage!r}, wanted one of {', '.join(true)}")
        if (shape := list(getattr(x, "shape", ()))) != list(true[stage].shape):
            raise ValueError(
                f"dump[{stage!r}]: got shape {shape}, wanted {list(true[stage].shape)}"
            )


def _finding(rows: list[Row], peak: float) -> str:
    entries = [f"at {row['enters_at']} for {row['plan']}" for row in rows if row["enters_at"]]
    return f"No stage of HF eager has an error above {number(peak)}, and " + (
        f"larger errors enter {listed(entries)}."
        if entries
        else f"nothing else here has over {MARGIN} times its error at any stage."
    )


def _draw(rows: list[Row], stages: list[str]) -> Figure:
    figure, [axes] = _plot.panels(1, 1, max(1.0 + 0.4 * len(rows), 2.4))
    cells = [[math.nan if row[x] is None else row[x] for x in stages] for row in rows]
    ticks = (stages, [row["plan"].replace(", ", ",\n") for row in rows])
    image = _plot.heatmap(axes, cells, ticks, _plot.error_colours(), _plot.one_digit)
    axes.set(xlabel="stage, in the order of computation", ylabel="plan")
    figure.colorbar(image, label=_plot.ERROR, extend="max", pad=0.015)
    return figure
