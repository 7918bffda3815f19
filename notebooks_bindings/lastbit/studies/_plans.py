"""Plans for the CPU's GDN pipeline, and their errors against the oracle."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from lastbit import _core, oracle, simulate
from lastbit._base.arrays import Array
from lastbit._base.profiles import FLA_PROFILE
from lastbit._base.tabular import Row
from lastbit._ops.gdn.call import (
    GdnInputs,
    GdnOptions,
    chunk_gated_delta_rule,
    recurrent_gated_delta_rule,
)

from ._kernel import Kernel, results
from ._shared import PRECISIONS, Inputs, error

Plan: TypeAlias = Mapping[str, Any]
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


def together(plans: tuple[Plan, ...]) -> tuple[Plan, ...]:
    """The plans, each two and all of them where they do not clash, and each narrow state as a
    server keeps it: rounded at every token."""
    named(plans)
    chunked = [x for x in plans if x.get("rule") != "recurrent" and x.get("profile") != FLA_PROFILE]
    more = [{"rule": "recurrent", "state": x["state"]} for x in chunked if "state" in x]
    for group in (*itertools.combinations(chunked, 2), chunked):
        merged = {key: x for plan in group for key, x in plan.items()}
        if all(plan.items() <= merged.items() for plan in group):
            more.append(merged)
    return (*plans, *(plan for plan in more if plan and plan not in plans))


def first_holding(plan: Plan, others: Mapping[str, Plan]) -> str | None:
    """The name of another plan that makes all of this one's choices."""
    return next((name for name, x in others.items() if plan.items() < x.items()), None)


def heads_of(inputs: Inputs) -> str:
    heads, width = inputs["v"].shape[2:]
    dtype = PRECISIONS[inputs["q"].dtype.name].name
    return f"{heads} heads of {inputs['k'].shape[-1]} x {width} in {dtype}"


def truth(inputs: Inputs) -> Result:
    result: Result = oracle.gated_delta_rule(**inputs, output_final_state=True, progress=False)
    return result


def run(inputs: Inputs, plan: Plan, dtype: str | None = "float32") -> Result:
    """By default the output stays in FP32: its last cast would hide every smaller error."""
    if plan.get("profile") != FLA_PROFILE:
        return simulate.gated_delta_rule(**inputs, **plan, output_final_state=True, dtype=dtype)
    if plan.keys() - {"profile", "rule"}:
        raise ValueError(f"plan: got {dict(plan)}, wanted at most a rule beside FLA's profile")
    rule = plan.get("rule", "chunked")
    arrays = GdnInputs(**{name: x for name, x in inputs.items() if name in GdnInputs._fields})
    options = GdnOptions(inputs.get("use_qk_l2norm_in_kernel", False), profile=FLA_PROFILE)
    if gap := _core.gdn_parity_gap(rule, arrays, options):
        raise ValueError(f"plan: got FLA's profile, wanted a case inside its envelope: {gap}")
    twin = recurrent_gated_delta_rule if rule == "recurrent" else chunk_gated_delta_rule
    return twin(**inputs, output_final_state=True, profile=FLA_PROFILE)  # FLA casts as it stores


def errors(result: Result, true: Result) -> Row:
    """Those of the whole arrays, and of the worst head, which they can hide."""
    (out, state), (true_out, true_state) = result, true
    heads = range(state.shape[1])
    return {
        "output_error": error(out, true_out),
        "state_error": error(state, true_state),
        "worst_head_output_error": max(error(out[:, :, h], true_out[:, :, h]) for h in heads),
        "worst_head_state_error": max(error(state[:, h], true_state[:, h]) for h in heads),
    }


def measure(inputs: Inputs, plans: Mapping[str, Plan], kernel: Kernel) -> tuple[list[Row], Result]:
    """A row of errors for each plan and for the kernel, and the truth."""
    true = truth(inputs)
    found = {name: run(inputs, plan) for name, plan in plans.items()}
    found |= results("gated_delta_rule", kernel, inputs)
    return [{"plan": name} | errors(x, true) for name, x in found.items()], true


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
