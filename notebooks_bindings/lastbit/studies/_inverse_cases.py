"""The inverse on a user's own matrices, and on those that arise in their GDN cases."""

import math
from functools import partial

import numpy as np

from lastbit import simulate
from lastbit._base.arrays import Array
from lastbit._base.progress import Progress
from lastbit._base.tabular import Row, listed, number

from . import _cases, _inverse, _kernel, _safety
from ._cases import Cases
from ._kernel import Kernel
from ._shared import Inputs, peaks, select
from ._study import Study, study

CHUNK = 64
SAMPLE = 32  # of each GDN case's matrices, for the methods


def _matrices(inputs: Inputs) -> tuple[Array, list[Row]]:
    """Matrices [count, n, n], and where each is."""
    if "l" in inputs:
        l = inputs["l"].reshape(-1, *inputs["l"].shape[-2:]).astype(np.float32)
        return l, [{"matrix": i} for i in range(len(l))]
    # Beside the diagonal's ones, a subnormal entry counts for nothing.
    stages = simulate.gated_delta_rule_stages(**inputs, flush_subnormals=True)["l"]
    lengths = [inputs["q"].shape[1]] * len(inputs["q"])
    if inputs.get("cu_seqlens") is not None:
        lengths = np.diff(inputs["cu_seqlens"]).tolist()
    places = [
        {"sequence": i, "head": head, "first_token": t, "last_token": min(t + CHUNK, length) - 1}
        for i, length in enumerate(lengths)
        for t in range(0, length, CHUNK)
        for head in range(stages.shape[1])
    ]
    return stages.reshape(-1, CHUNK, CHUNK), [{"matrix": i} | x for i, x in enumerate(places)]


def try_out(inputs: Inputs, kernel: Kernel) -> None:
    """Raises at once what the case's study would raise."""
    simulate.tri_inverse(**inputs)
    _kernel.results("tri_inverse", kernel, inputs)


@study
def inverse_cases(cases: Cases, *, kernel: Kernel = None, progress: Progress = True) -> Study:
    """Each method's worst error, and whether `kernel` is safe, on inverse cases and GDN cases."""
    rows, yours, sampled, longest, unjudged = [], [], False, 0, 0
    for origin, inputs in _cases.opened(cases, ("tri_inverse", "gated_delta_rule"), progress):
        with _cases.naming(origin["case"]):
            l, places = _matrices(inputs)
            chosen = np.arange(len(l))
            if "l" not in inputs:
                chosen = np.argsort(np.abs(l).sum(-1).max(-1), kind="stable")[-SAMPLE:]
                longest = max(longest, 1 + max(place["last_token"] for place in places))
            sampled |= len(chosen) < len(l)
            for row in _inverse.measure(l[chosen], ("float32", "bfloat16"), kernel):
                rows.append(origin | row | places[chosen[row["matrix"]]])
            if kernel:
                judged = [
                    origin | place | {"error": error, "limit": limit}
                    for place, error, limit in zip(places, *_inverse.judge(l, kernel), strict=True)
                    if math.isfinite(limit)
                ]
                unjudged += len(l) - len(judged)
                yours += sorted(judged, key=_safety.excess)[-1:]
    highest = peaks(select(rows, precision="FP32"), "method", "error")
    answers = [_safety.answer("Your inverse kernel", yours)] if kernel else []
    note = f"Matrices that were not judged, being too ill-conditioned or not finite: {unjudged:,}."
    notes = (note,) if unjudged else ()
    in_fp32, in_bf16 = (
        listed(f"{number(row['error'])} ({row['method']})" for row in each)
        for each in (highest, peaks(select(rows, precision="BF16"), "method", "error"))
    )
    finding = f"On your matrices the error in FP32 peaks at {in_fp32}, and in BF16 at {in_bf16}"
    if sampled:
        finding += f". Those peaks are of a sample: the {SAMPLE} of largest norm in each GDN case"
    return Study(
        "Your cases: the inverse",
        "\n".join([*map(_safety.in_words, answers), finding + ".", *notes]),
        f"The matrices are those of your inverse cases and, of each GDN case, up to {SAMPLE} "
        f"from all its heads and chunks of {CHUNK}. A point is the matrix of one case that a "
        "method inverts worst. A kernel is judged on every matrix, and is safe if its error is "
        "inside the bound for forward substitution in FP32. The dashed bound is for n = "
        f"{rows[0]['size']}.",
        {"files": _cases.files(cases), "tokens": longest, "matrices": SAMPLE},
        ({"answers": answers} if answers else {}) | {"peaks": highest, "errors": rows},
        {"Error and residual by condition": partial(_inverse.draw_conditions, rows)},
        notes=notes,
    )
