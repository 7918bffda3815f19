"""The twin's gradients of the gated delta rule, as they are and with its matrix products rounded.

The rounded ones set only the bound; the truth is the oracle's.
"""

import numpy as np

from lastbit import _core
from lastbit._base.profiles import DEFAULT_PROFILE
from lastbit._ops.gdn.backward import BackwardInputs
from lastbit._ops.gdn.records import GdnGradients, GdnOptions
from lastbit.checker._trial import Arrays

NAMES = GdnGradients._fields
# TF32 has FP16's precision and FP32's range.
_OPERANDS = {"float32": "float32", "float16": "tf32", "bfloat16": "bfloat16"}


def of_twin(
    case: Arrays,
    upstream: Arrays,
    profile: str = DEFAULT_PROFILE,
    chunk_size: int = 64,
    operands: str = "float32",
) -> Arrays:
    """For the oracle's keywords, and the gradients of "out" and perhaps of "final_state"."""
    inputs = BackwardInputs(
        **{name: case.get(name) for name in (*NAMES, "cu_seqlens")},
        state_indices=None,
        accepted_tokens=None,
        grad_out=upstream["out"],
        grad_final_state=upstream.get("final_state"),
    )
    options = GdnOptions(case["use_qk_l2norm_in_kernel"], case["scale"], chunk_size, profile)
    found, _ = _core.simulate_gated_delta_rule_backward(inputs, options, operands)
    return {name: x for name, x in zip(NAMES, found, strict=True) if x is not None}


def baseline(case: Arrays, upstream: Arrays, chunk_size: int, precision: str) -> Arrays:
    """In FP32, so that no last rounding adds to the error."""
    wide = {name: np.asarray(case[name], np.float32) for name in NAMES if case[name] is not None}
    return of_twin(case | wide, upstream, chunk_size=chunk_size, operands=_OPERANDS[precision])
