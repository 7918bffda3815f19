"""A user's own cases: whether a plan or a kernel is safe on them, and where it does worst."""

import math
import os
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TypeAlias

import numpy as np
from matplotlib.figure import Figure

from lastbit import oracle, simulate
from lastbit._base.arrays import Array
from lastbit._base.compare import compare
from lastbit._base.host import in_default_environment
from lastbit._base.progress import Progress
from lastbit._base.tabular import Row, listed, number, percent
from lastbit._evidence.case_file import Case, PathLike, load
from lastbit._ops.rope.call import rope
from lastbit.checker._ops.rope.op import head_axis_of

from . import _inverse, _kernel, _map, _plans, _plot, _rounding, _safety
from ._kernel import Kernel
from ._plans import EAGER, Plan
from ._safety import Limits
from ._shared import KERNEL, CaseLike, Inputs, distinct, inputs_of, peaks, select, steps, worst
from ._study import Study

Cases: TypeAlias = Sequence[CaseLike | PathLike]

CHUNK = 64
MATRICES = 32  # of each GDN case


@contextmanager
def naming(name: object) -> Iterator[None]:
    """What goes wrong in the block names the case."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}: {error}") from error


def _opened(cases: Cases, ops: tuple[str, ...], progress: Progress) -> Iterator[tuple[Row, Inputs]]:
    """Each case's number and name, and its inputs. A dict without `l` is of the last op."""
    if isinstance(cases, str) or not isinstance(cases, Sequence) or not cases:
        raise TypeError(f"cases: got {cases!r:.80}, wanted a list of cases or of their paths")
    for index, case in enumerate(steps(cases, progress, f"your {ops[0]} cases"), 1):
        name = f"case {index}"
        if isinstance(case, str | os.PathLike):
            name, case = os.path.basename(case), load(case)
        op = ops[0] if isinstance(case, Mapping) and "l" in case else ops[-1]
        if isinstance(case, Case):
            name, op = case.label or name, case.op if case.op in ops else op
        with naming(name):
            inputs = inputs_of(op, case)
        yield {"number": index, "case": name}, inputs


def try_out(op: str, inputs: Inputs, kernel: Kernel) -> None:
    """Raises at once what the case's study would raise."""
    if op == "rope":
        rope(**inputs)
    elif op == "tri_inverse":
        simulate.tri_inverse(**inputs)
    else:
        _plans.run(inputs := _plans.first_tokens(inputs, CHUNK), {})
    _kernel.results(op, kernel, inputs)


def _settings(cases: Cases) -> Row:
    return {"files": [str(x) for x in cases if isinstance(x, str | os.PathLike)]}


def _count(cases: Cases, kind: str) -> str:
    return f"{len(cases)} {kind} cases" if len(cases) > 1 else f"one {kind} case"


def _unjudged(count: int) -> str:
    note = f"\n{count:,} stretches were not judged, as HF eager's result is not finite."
    return note if count else ""


def _by_token(x: Array, inputs: Inputs) -> Array:
    """RoPE's q or k as [rows, tokens, heads, width]. Fewer axes are taken as one head."""
    if x.ndim < 4:
        return x.reshape(1, -1, 1, x.shape[-1])
    return x.swapaxes(1, 2) if head_axis_of(inputs) == 1 else x


@in_default_environment
def rope_cases(cases: Cases, *, kernel: Kernel = None, progress: Progress = True) -> Study:
    """Whether `kernel` is safe on RoPE cases, and how many of its bits are not HF eager's."""
    rows, heads, unjudged = [], [], 0
    for origin, inputs in _opened(cases, ("rope",), progress):
        with naming(origin["case"]):
            true = oracle.rope(**inputs, progress=False)
            results: dict[str, tuple[Array, ...]] = {EAGER: rope(**inputs)}
            results["once"] = _rounding.run(inputs, "once")
            results |= _kernel.results("rope", kernel, inputs)
        found = {recipe: _rounding.flat(x, inputs) for recipe, x in results.items()}
        for recipe, x in found.items():
            versus = compare(x, np.concatenate([y.ravel() for y in true if y is not None]))
            row = {"recipe": recipe, "error": versus.rel_l2_error}
            row["misrounded_share"] = versus.differing_share
            rows.append(
                origin | row | {"differing_share": compare(x, found[EAGER]).differing_share}
            )
        for part, *arrays in zip("qk", true, results[EAGER], results.get(KERNEL, ()), strict=False):
            wanted, eager, got = (_by_token(x, inputs) for x in arrays)
            limits = Limits(wanted, eager, inputs["q"].dtype.name)
            heads += [origin | {"part": part} | row for row in limits.by_head(got)]
            unjudged += int(limits.unjudged.sum())
    answers = [_safety.answer("Your RoPE kernel", heads)] if kernel else []
    peak = worst(select(rows, recipe=KERNEL if kernel else "once"), "differing_share")
    share = f"up to {percent(peak['differing_share'])} of the elements ({peak['case']})"
    bits = (
        f"On {_count(cases, 'RoPE')}, {KERNEL if kernel else 'a kernel that rounds once'} differs "
        f"from HF eager in {share if peak['differing_share'] else 'no bit'}."
    )
    return Study(
        "Your cases: RoPE",
        "\n".join([*map(_safety.in_words, answers), bits]) + _unjudged(unjudged),
        "HF eager is lastbit.rope with the case's recipe. The misrounded share is against the "
        f"oracle, rounded once, and the differing share is against HF eager. {_safety.MEANING}",
        _settings(cases),
        ({"answers": answers} if answers else {}) | {"errors": rows},
        {"Error of each case, and the share of it that is not eager's": partial(_draw_rope, rows)},
    )


def _draw_rope(rows: list[Row]) -> Figure:
    figure, (errors, bits) = _plot.panels(1, 2, 3.4)
    hold = _plot.log_axis(errors, "y", _plot.ERROR, _plot.column(rows, "error"))
    _plot.lines(errors, rows, "number", "error", "recipe", hold, linestyle="")
    _plot.lines(bits, rows, "number", "differing_share", "recipe", linestyle="")
    bits.set_ylabel("share that is not HF eager's bits")
    for axes in (errors, bits):
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        axes.set_xlabel("case (its number in the table)")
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
    gates = inputs["g"][0].astype(np.float64)
    decays = -gates.reshape(count, gates.shape[1], -1).mean((0, 2))  # over channels too
    similarities = np.repeat(similarities, len(decays) // len(similarities))
    return [
        {"head": head, "similarity": float(similarity), "decay": float(decay)}
        for head, (similarity, decay) in enumerate(zip(similarities, decays, strict=True))
        if np.isfinite(similarity) and not np.isnan(decay)
    ]


def _judge_sequence(
    inputs: Inputs, plans: dict[str, Plan], kernel: Kernel
) -> tuple[list[Row], int]:
    """A row for each plan, head and result, and the number of stretches that are not judged."""

    def by_token(result: tuple[Array, ...]) -> dict[str, Array]:
        out, state = result
        return {"output": out, "final state": state.reshape(len(state), 1, state.shape[1], -1)}

    dtype, true = inputs["q"].dtype.name, by_token(_plans.truth(inputs))
    eager = by_token(_plans.run(inputs, {}))
    cast = eager | {"output": eager["output"].astype(dtype)}
    limits = {part: Limits(x, cast[part], dtype) for part, x in true.items()}

    def results() -> Iterator[tuple[str, dict[str, Array]]]:
        for name, plan in plans.items():
            yield name, by_token(_plans.run(inputs, plan)) if plan else eager
        for name, result in _kernel.results("gated_delta_rule", kernel, inputs).items():
            yield name, by_token(result)

    rows = [
        {"plan": name, "part": part} | row
        for name, result in results()
        for part, x in result.items()
        for row in limits[part].by_head(x)
    ]
    return rows, int(limits["output"].unjudged.sum())


def _answers(rows: list[Row], named: dict[str, Plan], asked: tuple[Plan, ...]) -> list[Row]:
    """For each plan that was asked about, and each combination that fails though its parts pass."""
    plans = {name: plan for name, plan in named.items() if plan}
    found = [_safety.answer(name, select(rows, plan=name)) for name in plans]
    failing = {row["subject"]: plans[row["subject"]] for row in select(found, safe=False)}
    answers = []
    for row, plan in zip(found, plans.values(), strict=True):
        explained = any(x.items() < plan.items() for x in failing.values())
        if plan in asked or (row["safe"] is False and not explained):
            fails_in = _plans.first_holding(plan, failing) if row["safe"] else None
            answers.append(row | {"safe": row["safe"] and not fails_in, "fails_in": fails_in})
    return sorted(answers, key=lambda row: (row["safe"] is True, bool(row["fails_in"])))


@in_default_environment
def gdn_cases(
    cases: Cases, *plans: Plan, kernel: Kernel = None, progress: Progress = True
) -> Study:
    """Whether each plan, and `kernel`, is safe on every token and head of GDN cases.

    Args:
        plans: As in `what_if`. They are also tried together. With neither a plan nor a kernel,
            BF16 operands and repeated squaring are tried.
    """
    named = _plans.named(_plans.together(plans)) if plans or kernel else _map.PLANS
    rows, heads, origins, unjudged = [], [], [], 0
    for origin, whole in _opened(cases, ("gated_delta_rule",), progress):
        origins.append(origin)
        nearest: dict[tuple[str, int], Row] = {}
        with naming(origin["case"]):
            for index, inputs in _plans.sequences(whole):
                found, skipped = _judge_sequence(inputs, named, kernel)
                unjudged += skipped
                for row in found:
                    row["sequence"] += index
                    key = row["plan"], row["head"]
                    nearest[key] = max(nearest.get(key, row), row, key=_safety.excess)
        rows += [origin | row for row in nearest.values()]
        heads += [origin | place for place in places(_plans.first_tokens(whole))]
    answers = _answers(rows, named, plans or tuple(named.values()))
    if kernel:
        answers.insert(0, _safety.answer("Your GDN kernel", select(rows, plan=KERNEL)))
    words = [f"Every token of {_count(cases, 'GDN')} was run.", *map(_safety.in_words, answers)]
    return Study(
        "Your cases: GDN",
        "\n".join(words) + _unjudged(unjudged),
        f"{_safety.MEANING} A head's final state counts as one more stretch. A kernel's output "
        "includes its cast to the inputs' dtype, and the plans' outputs do not. A head's "
        "similarity is the mean cosine between two keys of a case's first sequence.",
        _settings(cases) | {"plans": list(map(dict, named.values()))},
        {"answers": answers, "cases": origins, "by head": rows, "heads": heads},
        {"Worst error of each case and head; a cross is over the limit": partial(_draw_heads, rows)}
        if rows
        else {},
    )


def _draw_heads(rows: list[Row]) -> Figure:
    plans = distinct(rows, "plan")
    count, heads = (max(_plot.column(rows, key)) for key in ("number", "head"))
    across = min(len(plans), 3) if len(plans) != 4 else 2
    down = math.ceil(len(plans) / across)
    figure, panels = _plot.panels(down, across, down * min(1.9 + 0.12 * count, 6.0))
    for axes, plan in zip(panels, plans, strict=False):
        own = select(rows, plan=plan)
        cells = np.full((count, heads + 1), np.nan)
        for row in own:
            cells[row["number"] - 1, row["head"]] = row["error"]
        image = _plot.heatmap(axes, cells, None, _plot.error_colours(), None)
        image.set_extent((-0.5, heads + 0.5, count + 0.5, 0.5))
        unsafe = [row for row in own if _safety.excess(row) > 1]
        size = min(30, 900 / max(count, heads + 1))
        x, y = _plot.column(unsafe, "head"), _plot.column(unsafe, "number")
        axes.scatter(x, y, size, "#D55E00", marker="x")
        axes.locator_params(integer=True, min_n_ticks=1)
        axes.set_ylim(count + 0.5, 0.5)
        axes.set(xlabel="head", ylabel="case number")
        axes.set_title(textwrap.fill(plan, 36), size=10)
    for axes in panels[len(plans) :]:
        axes.remove()
    figure.colorbar(image, ax=panels[: len(plans)], label=_plot.ERROR, extend="max", pad=0.015)
    return figure


def _matrices(inputs: Inputs) -> tuple[Array, list[Row]]:
    """Matrices [count, n, n], and where each is. Of a GDN case, those with the largest row sums."""
    if "l" in inputs:
        l = inputs["l"].reshape(-1, *inputs["l"].shape[-2:]).astype(np.float32)
        return l, [{"matrix": i} for i in range(len(l))]
    stages = simulate.gated_delta_rule_stages(**inputs)["l"]
    lengths = [inputs["q"].shape[1]] * len(inputs["q"])
    if inputs.get("cu_seqlens") is not None:
        lengths = np.diff(inputs["cu_seqlens"]).tolist()
    where = [
        {"sequence": i, "head": head, "first_token": t, "last_token": min(t + CHUNK, length) - 1}
        for i, length in enumerate(lengths)
        for t in range(0, length, CHUNK)
        for head in range(stages.shape[1])
    ]
    l = stages.reshape(-1, CHUNK, CHUNK)
    chosen = np.argsort(np.abs(l).sum(-1).max(-1), kind="stable")[-MATRICES:]
    return l[chosen], [where[i] for i in chosen]


@in_default_environment
def inverse_cases(cases: Cases, *, kernel: Kernel = None, progress: Progress = True) -> Study:
    """Each method's worst error, and whether `kernel` is safe, on inverse cases and GDN cases."""
    rows, sampled = [], False
    for origin, inputs in _opened(cases, ("tri_inverse", "gated_delta_rule"), progress):
        with naming(origin["case"]):
            l, where = _matrices(inputs)
            found = _inverse.measure(l, ("float32", "bfloat16"), kernel)
            rows += [{"case": origin["case"]} | where[row.pop("matrix")] | row for row in found]
        sampled |= "l" not in inputs and len(l) == MATRICES
    highest = peaks(select(rows, precision="FP32"), "method", "error")
    keys = ("case", "matrix", "sequence", "head", "first_token", "last_token", "error")
    yours = [
        {key: row[key] for key in keys if key in row} | {"limit": row["error_bound"]}
        for row in select(rows, method=KERNEL)
        if math.isfinite(row["error_bound"])
    ]
    answers = [_safety.answer("Your inverse kernel", yours)] if kernel else []
    finding = "On your matrices the error in FP32 peaks at " + listed(
        f"{number(row['error'])} ({row['method']})" for row in highest
    )
    if sampled:
        finding += f". That is a sample: the {MATRICES} of largest norm in each GDN case"
    return Study(
        "Your cases: the inverse",
        "\n".join([*map(_safety.in_words, answers), finding + "."]),
        f"The matrices are those of your inverse cases and, of each GDN case, up to {MATRICES} "
        f"from all its heads and chunks of {CHUNK}. A point is the matrix of one case that a "
        "method inverts worst. A kernel is safe if it is inside the bound for forward "
        f"substitution in FP32. The dashed bound is for n = {rows[0]['size']}.",
        _settings(cases) | {"matrices": MATRICES},
        ({"answers": answers} if answers else {}) | {"peaks": highest, "errors": rows},
        {"Error and residual by condition": partial(_inverse.draw_conditions, rows)},
    )
