"""GDN on a user's own cases: whether a plan or a kernel is safe, and where it does worst."""

import numpy as np

from lastbit._base.arrays import Array
from lastbit._base.progress import Progress
from lastbit._base.tabular import Row

from . import _cases, _gradients, _heads, _kernel, _map, _plans, _safety
from ._cases import Cases
from ._kernel import Kernel
from ._plans import EAGER, Plan
from ._safety import Tally
from ._shared import KERNEL, Inputs, peaks, select
from ._study import Study, study


def places(inputs: Inputs) -> list[Row]:
    """Each value head's place on the map; none if there is no second key, or no finite one."""
    keys = inputs["k"][0].astype(np.float64)
    if (count := len(keys)) < 2:
        return []
    with np.errstate(all="ignore"):
        squares = np.einsum("thk,thk->th", keys, keys)
        factors = 1 / np.maximum(np.sqrt(squares), 1e-30)
        total = np.einsum("thk,th->hk", keys, factors)  # of the unit keys
        own_products = (squares * factors**2).sum(0)
        similarities = (np.square(total).sum(-1) - own_products) / (count * (count - 1))
    gates = inputs["g"][0].astype(np.float64)
    decays = -gates.reshape(count, gates.shape[1], -1).mean((0, 2))  # over channels too
    similarities = np.repeat(similarities, len(decays) // len(similarities))
    return [
        {"head": head, "similarity": float(similarity), "decay": float(decay)}
        for head, (similarity, decay) in enumerate(zip(similarities, decays, strict=True))
        if np.isfinite(similarity) and not np.isnan(decay)
    ]


def _judge_results(
    tally: Tally, where: Row, inputs: Inputs, plans: dict[str, Plan], kernel: Kernel
) -> None:
    flush, eager = _plans.can_flush(inputs, true := _plans.truth(inputs))
    limits = _plans.limits(tally, inputs, true, eager)
    for name, plan in plans.items():
        result = _plans.run(inputs, plan, flush=flush) if plan else eager
        _plans.judge(tally, name, where, limits, result)
    for name, result in _kernel.results("gated_delta_rule", kernel, inputs).items():
        _plans.judge(tally, name, where, limits, result)


def _judge_gradients(
    tally: Tally, where: Row, inputs: Inputs, plans: dict[str, Plan], kernel: Kernel
) -> None:
    def by_token(gradients: dict[str, Array]) -> dict[str, Array]:
        """A key head's gradient stands at each of its value heads."""
        arrays = {name: gradients[name] for name in ("q", "k", "v", "g", "beta")}
        return {
            name: x.reshape(*x.shape[:3], -1).repeat(inputs["v"].shape[2] // x.shape[2], 2)
            for name, x in arrays.items()
        }

    def add(subject: str, gradients: dict[str, Array]) -> None:
        for name, x in by_token(gradients).items():
            tally.add(subject, where | {"part": f"gradient of {name}"}, limits[name], x)

    upstream = _gradients.upstream_for(inputs, seed=0)
    eager = by_token(_gradients.run(inputs, upstream, {}))
    true = by_token(_gradients.truth(inputs, upstream))
    limits = {x: tally.limits(true[x], eager[x], inputs["q"].dtype.name) for x in true}
    for name, plan in plans.items():
        if _gradients.can_follow(plan):
            add(name, _gradients.run(inputs, upstream, plan))
    if kernel:
        add(KERNEL, _kernel.gradients(kernel, inputs, upstream))


def try_out(inputs: Inputs, plans: list[Plan], kernel: Kernel, gradients: bool) -> None:
    """Raises at once what the case's study would raise."""
    start = _plans.first_tokens(inputs, 2)
    for plan in ({}, *plans):
        _plans.run(start, plan)
    _kernel.results("gated_delta_rule", kernel, start)
    if gradients:
        upstream = _gradients.upstream_for(start, seed=0)
        _gradients.run(start, upstream, {})
        if kernel:
            _kernel.gradients(kernel, start, upstream)


@study
def gdn_cases(
    cases: Cases,
    *plans: Plan,
    kernel: Kernel = None,
    gradients: bool = False,
    progress: Progress = True,
) -> Study:
    """Whether each plan, and `kernel`, is safe on every token and head of GDN cases.

    Args:
        plans: As in `what_if`. They are also tried together. With neither a plan nor a kernel,
            BF16 operands and repeated squaring are tried.
        gradients: Also judge the gradients, for a random gradient of the output. Of a plan's keys,
            the backward pass follows only `operands` and `chunk_size`.
    """
    asked = plans if plans or kernel else tuple(x for x in _map.PLANS.values() if x)
    named = _plans.named(_plans.together(asked) if plans else asked)
    subjects = [*named, KERNEL] if kernel else [*named]
    tally, origins, heads, longest = Tally(), [], [], 0
    for origin, whole in _cases.opened(cases, ("gated_delta_rule",), progress):
        with _cases.naming(origin["case"]):
            for index, inputs in _plans.sequences(whole):
                _judge_results(tally, origin | {"sequence": index}, inputs, named, kernel)
                if gradients:
                    _judge_gradients(tally, origin | {"sequence": index}, inputs, named, kernel)
                longest = max(longest, inputs["q"].shape[1])
            heads += [origin | place for place in places(_plans.first_tokens(whole))]
        origins.append(origin)
    errors = [
        origin | {"plan": name} | _plans.errors_in(tally, name, origin["number"])
        for origin in origins
        for name in subjects
    ]
    answers = _plans.answers(tally, named, asked)
    if kernel:
        answers.insert(0, _safety.answer("Your GDN kernel", tally.heads(KERNEL)))
    notes = tally.note()
    if gradients and (
        forward_only := [name for name, x in named.items() if not _gradients.can_follow(x)]
    ):
        notes.append(f"Judged without gradients, for want of a model: {'; '.join(forward_only)}.")
    run = f"Every token of {_cases.counted(cases, 'GDN')} was run"
    run += ", forward and backward." if gradients else "."
    shown = [name for name in subjects if name in (EAGER, KERNEL) or select(answers, subject=name)]
    return Study(
        "Your cases: GDN",
        "\n".join([run, *map(_safety.in_words, answers), *notes]),
        f"{_safety.MEANING} A head's final state counts as one more stretch. A kernel's output "
        "includes its cast to the inputs' dtype, and so does that of FLA's profile. The other "
        "plans' outputs do not. A head's similarity is the mean cosine between two keys of a "
        "case's first sequence.",
        {"files": _cases.files(cases), "tokens": longest, "plans": _plans.spelled(named)}
        | {"gradients": gradients, **_safety.SETTINGS},
        {
            "answers": answers,
            "peaks": peaks(errors, "plan", "state_error"),
            "errors": errors,
            "by head": tally.table("plan"),
            "heads": heads,
        },
        _heads.plots(tally, shown, origins),
        notes=tuple(notes),
    )
