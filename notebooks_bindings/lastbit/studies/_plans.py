"""Plans for the CPU's GDN pipeline, and their errors against the oracle."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from lastbit import oracle, simulate
from lastbit._base.arrays import Array
from lastbit._base.tabular import Row

from ._shared import PRECISIONS, Inputs, error

Plan: TypeAlias = Mapping[str, Any]
Result: TypeAlias = tuple[Array, ...]

EAGER = "HF eager"
OLD_EAGER: Plan = {"profile": "hf-4.57-hopper"}
STAGE_KEYS = ("state", "operands", "accumulate", "inverse")
PLAN_KEYS = (*STAGE_KEYS, "inverse_method", "chunk_size", "rule", "profile")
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


def heads_of(inputs: Inputs) -> str:
    heads, width = inputs["v"].shape[2:]
    dtype = PRECISIONS[inputs["q"].dtype.name].name
    return f"{heads} heads of {inputs['k'].shape[-1]} x {width} in {dtype}"


def truth(inputs: Inputs) -> Result:
    result: Result = oracle.gated_delta_rule(**inputs, output_final_state=True, progress=False)
    return result


def run(inputs: Inputs, plan: Plan, dtype: str | None = "float32") -> Result:
    """By default the output stays in FP32: its last cast would hide every smaller error."""
    return simulate.gated_delta_rule(**inputs, **plan, output_final_state=True, dtype=dtype)


def errors(result: Result, true: Result) -> Row:
    return {"output_error": error(result[0], true[0]), "state_error": error(result[1], true[1])}


def cast_error(inputs: Inputs, true: Result) -> float:
    """What even the true output loses in its cast to the dtype of q."""
    return error(true[0].astype(inputs["q"].dtype), true[0])


def first_tokens(inputs: Inputs, tokens: int | None = None) -> Inputs:
    """The start of the first sequence that has any tokens."""
    rows = inputs["q"].shape[:2]
    for name, axes in _AXES.items():
        if len(shape := inputs[name].shape) != axes or shape[:2] != rows:
            raise ValueError(
                f"case[{name!r}]: got shape {list(shape)}, wanted {axes} axes that start as q's"
            )
    sequence, length = 0, rows[1]
    if (offsets := inputs.get("cu_seqlens")) is not None:
        lengths = np.diff(offsets)
        sequence = int(np.argmax(lengths > 0))
        length = int(lengths[sequence])
    cut = {name: inputs[name][:1, :length][:, :tokens] for name in _AXES}
    if (state := inputs.get("initial_state")) is not None:
        cut["initial_state"] = state[sequence : sequence + 1]
    return {name: x for name, x in (inputs | cut).items() if name != "cu_seqlens"}
