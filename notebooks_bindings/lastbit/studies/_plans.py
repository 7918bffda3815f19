"""Plans for the CPU's GDN pipeline, and their errors against the oracle."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np

from lastbit import _core, cases, oracle, simulate
from lastbit._base.arrays import Array
from lastbit._base.foreign import Fields
from lastbit._base.profiles import FLA_PROFILE
from lastbit._base.tabular import Row
from lastbit._ops.gdn.call import (
    GdnInputs,
    GdnOptions,
    chunk_gated_delta_rule,
    recurrent_gated_delta_rule,
)

from . import _safety
from ._kernel import Kernel, results
from ._safety import STATE, Limits, Tally
from ._shared import PRECISIONS, Inputs, error

Plan: TypeAlias = Fields
Result: TypeAlias = tuple[Array, ...]

EAGER = "HF eager"
OLD_EAGER: Plan = {"profile": "hf-4.57-hopper"}
STAGE_KEYS = ("state", "operands", "accumulate", "inverse")
PLAN_KEYS = (*STAGE_KEYS, "inverse_method", "product", "chunk_size", "rule", "profile")
_AXES = {"q": 4, "k": 4, "v": 4, "g": 3, "beta": 3}


def named(plans: tuple[Plan, ...]) -> dict[str, Plan]:
    """HF eager, and then each plan under the name that spells it out."""
    result: dict[str, Plan] = {EAGER: {}}
    for plan in plans:
        if not isinstance(plan, Mapping):
            raise TypeError(f"plan: got {type(plan).__name__}, wanted a dict")
        for key in plan:
            if key not in PLAN_KEYS:
                raise ValueError(f"plan: got the key {key!r}, wanted one of {', '.join(PLAN_KEYS)}")
            if plan.get("rule") == "recurrent" and key not in ("rule", "state", "profile"):
                raise ValueError(
                    f"plan: got {key} with the recurrent rule, wanted state or profile alone: "
                    "that rule has no chunks and no matrix products"
                )
        result[", ".join(f"{key}={value}" for key, value in plan.items()) or EAGER] = plan
    return result


def spelled(plans: Mapping[str, Plan]) -> dict[str, Row]:
    """For a study's settings."""
    return {name: dict(plan) for name, plan in plans.items()}


def check(plan: Plan) -> None:
    """Raises if the plan could run on no case."""
    named((plan,))
    run(cases.gated_delta_rule(tokens=1, heads=1, key_size=64), plan)


def _merged(first: Plan, second: Plan) -> Plan | None:
    """None if they clash: on one key, or as a tensor core does with a narrow accumulator."""
    both = {**first, **second}
    try:
        check(both)
    except ValueError:
        return None
    return both if first.items() <= both.items() else None


def _as_served(plan: Plan) -> Plan | None:
    """A server runs the recurrent rule, and so rounds a narrow state at every token."""
    if plan.get("state", "float32") == "float32":
        return None
    return {"rule": "recurrent"} | {key: plan[key] for key in ("state", "profile") if key in plan}


def together(plans: tuple[Plan, ...]) -> tuple[Plan, ...]:
    """The plans, each two of them, each with as many others as go with it, and each narrow state
    as a server keeps it."""
    for plan in plans:
        check(plan)
    more = [_merged(*pair) for pair in itertools.combinations(plans, 2)]
    for group in plans:
        for plan in plans:
            group = _merged(group, plan) or group
        more.append(group)
    found: list[Plan] = []
    for each in (*plans, *more, *(_as_served(x) for x in (*plans, *more) if x)):
        if each and each not in found:
            found.append(each)
    return tuple(found)


def _explained(plan: Plan, failing: Mapping[str, Plan]) -> bool:
    """Whether a part of the plan fails alone."""
    return any(x.items() < plan.items() for x in failing.values())


def failure_of(plan: Plan, failing: Mapping[str, Plan]) -> str | None:
    """Words for the way in which a plan that is safe alone fails, if it does."""
    if _as_served(plan) in failing.values():
        return "with its state rounded at every token, as a server rounds it"
    wider = {
        name: _explained(x, failing) for name, x in failing.items() if plan.items() < x.items()
    }
    if not wider:
        return None
    name = min(wider, key=wider.__getitem__)
    return f"within the plan {name}" + ", of which another part fails alone" * wider[name]


def answers(tally: Tally, plans: Mapping[str, Plan], asked: Sequence[Plan]) -> list[Row]:
    """For each plan that was asked about, for a server's form of it that fails, and for each
    combination that fails though its parts pass. The failures come first."""
    found = {name: _safety.answer(name, tally.heads(name)) for name in plans if plans[name]}
    failing = {name: plans[name] for name, row in found.items() if row["safe"] is False}
    rows = []
    for name, row in found.items():
        served = plans[name] in map(_as_served, asked)
        telling = name in failing and (served or not _explained(plans[name], failing))
        if plans[name] in asked or telling:
            fails_in = failure_of(plans[name], failing) if row["safe"] else None
            rows.append(row | {"safe": row["safe"] and not fails_in, "fails_in": fails_in})
    return sorted(rows, key=_safety.rank)


def heads_of(inputs: Inputs) -> str:
    heads, width = inputs["v"].shape[2:]
    dtype = PRECISIONS[inputs["q"].dtype.name].name
    return f"{heads} heads of {inputs['k'].shape[-1]} x {width} in {dtype}"


def truth(inputs: Inputs) -> Result:
    result: Result = oracle.gated_delta_rule(**inputs, output_final_state=True, progress=False)
    return result


def run(inputs: Inputs, plan: Plan, dtype: str | None = "float32", flush: bool = False) -> Result:
    """By default the output stays in FP32: its last cast would hide every smaller error."""
    if plan.get("profile") != FLA_PROFILE:
        return simulate.gated_delta_rule(
            **inputs, **plan, output_final_state=True, dtype=dtype, flush_subnormals=flush
        )
    if plan.keys() - {"profile", "rule"}:
        raise ValueError(f"plan: got {dict(plan)}, wanted at most a rule beside FLA's profile")
    rule = plan.get("rule", "chunked")
    arrays = GdnInputs(**{name: x for name, x in inputs.items() if name in GdnInputs._fields})
    options = GdnOptions(inputs.get("use_qk_l2norm_in_kernel", False), profile=FLA_PROFILE)
    if gap := _core.gdn_parity_gap(rule, arrays, options):
        raise ValueError(f"plan: got FLA's profile, wanted a case inside its envelope: {gap}")
    twin = recurrent_gated_delta_rule if rule == "recurrent" else chunk_gated_delta_rule
    return twin(**inputs, output_final_state=True, profile=FLA_PROFILE)  # FLA casts as it stores


def _parts(result: Result) -> dict[str, Array]:
    """As a `Tally` takes them: the state stands as one token."""
    out, state = result
    return {"output": out, STATE: state.reshape(len(state), 1, state.shape[1], -1)}


def can_flush(inputs: Inputs, true: Result) -> tuple[bool, Result]:
    """Whether subnormals, which are slow, may be flushed to zero, and eager's result either way.

    They may if eager is still accurate without them, wherever FP32 can hold the truth at all.
    """
    flushed = run(inputs, {}, flush=True)
    pairs = zip(_parts(flushed).values(), _parts(true).values(), strict=True)
    if all(_safety.is_within(1e-4, *pair) for pair in pairs):
        return True, flushed
    return False, run(inputs, {})


def limits(tally: Tally, inputs: Inputs, true: Result, eager: Result) -> dict[str, Limits]:
    """By part, from eager's results before the output's cast."""
    dtype = inputs["q"].dtype.name
    cast = _parts((eager[0].astype(dtype), eager[1]))
    return {part: tally.limits(x, cast[part], dtype) for part, x in _parts(true).items()}


def judge(tally: Tally, name: str, where: Row, allowed: dict[str, Limits], result: Result) -> None:
    for part, x in _parts(result).items():
        tally.add(name, where | {"part": part}, allowed[part], x)


def errors_in(tally: Tally, name: str, case: int) -> Row:
    """Those of the whole arrays and of the worst head, which they can hide, and the verdict."""
    out, state = (tally.errors(name, case, part) for part in ("output", STATE))
    heads = [row for row in tally.heads(name) if row["number"] == case]
    return {
        "output_error": out[0],
        "state_error": state[0],
        "worst_head_output_error": out[1],
        "worst_head_state_error": state[1],
        "safe": _safety.answer(name, heads)["safe"],
    }


def measure(inputs: Inputs, plans: Mapping[str, Plan], kernel: Kernel) -> tuple[list[Row], Result]:
    """A row of errors for each plan and for the kernel, and the truth. The first plan is eager."""
    tally, true = Tally(), truth(inputs)
    found = {name: run(inputs, plan) for name, plan in plans.items()}
    found |= results("gated_delta_rule", kernel, inputs)
    allowed = limits(tally, inputs, true, found[EAGER])
    for name, result in found.items():
        judge(tally, name, {"number": 1, "sequence": 0}, allowed, result)
    return [{"plan": name} | errors_in(tally, name, 1) for name in found], true


def cast_error(inputs: Inputs, true: Result) -> float:
    """What even the true output loses in its cast to the dtype of q."""
    return error(true[0].astype(inputs["q"].dtype), true[0])


def sequences(inputs: Inputs) -> Iterator[tuple[int, Inputs]]:
    """Each packed sequence that has tokens, with its number; or else the whole batch, as 0."""
    rows = inputs["q"].shape[:2]
    for name, axes in _AXES.items():
        shape = inputs[name].shape
        per_channel = name == "g" and len(shape) == 4
        if (len(shape) != axes and not per_channel) or shape[:2] != rows:
            raise ValueError(
                f"case[{name!r}]: got shape {list(shape)}, wanted {axes} axes that start as q's"
            )
    unpacked = {name: x for name, x in inputs.items() if name != "cu_seqlens"}
    if (offsets := inputs.get("cu_seqlens")) is None:
        yield 0, unpacked
        return
    if rows[0] != 1 or offsets[0] != 0 or offsets[-1] != rows[1] or min(np.diff(offsets)) < 0:
        raise ValueError(
            f"cu_seqlens: got {offsets}, wanted offsets from 0 to {rows[1]} in one row"
        )
    for i, (start, end) in enumerate(itertools.pairwise(offsets)):
        if end > start:
            yield i, _cut(unpacked, i, slice(start, end))


def _cut(inputs: Inputs, state: int, tokens: slice) -> Inputs:
    cut = {name: inputs[name][:1, tokens] for name in _AXES}
    if inputs.get("initial_state") is not None:
        cut["initial_state"] = inputs["initial_state"][state : state + 1]
    return inputs | cut


def first_tokens(inputs: Inputs, tokens: int | None = None) -> Inputs:
    """The start of the first sequence that has any tokens."""
    _, first = next(sequences(inputs))
    return _cut(first, 0, slice(tokens))
