"""The mathematics of each op, from its definition, in FP64 or wider arithmetic.

The oracles share no arithmetic with the twins. They compute on the CPU, and their results, which
carry no autograd graph, come back on the device that the inputs were on. Unless noted, each takes:

    precision: Significant bits of the working arithmetic: 53 (FP64), 113, 256 or 512.
    dtype: What the result is rounded to, once and to nearest even; float64 by default.
    estimate_error: Run again at the next precision, and return an `Estimate`.
    progress: True shows a bar once a run is long, False shows nothing, and a function is called
        with the share done. Ctrl-C stops a run in any case.
"""

from ._ops.conv.oracle import causal_conv1d
from ._ops.evaluation import Estimate
from ._ops.gates.oracle import gdn_gates
from ._ops.gdn.oracle import (
    GdnGradients,
    gated_delta_rule,
    gated_delta_rule_backward,
    gated_delta_rule_stages,
)
from ._ops.inverse.oracle import condition_number, tri_inverse, tri_solve
from ._ops.norm.oracle import gated_rms_norm, norm_rope
from ._ops.rope.oracle import rope, rope_backward
from ._ops.step.oracle import gdn_decode_step
from ._ops.tables.oracle import rope_exact_angles, rope_frequencies, rope_tables

__all__ = [
    "Estimate",
    "GdnGradients",
    "causal_conv1d",
    "condition_number",
    "gated_delta_rule",
    "gated_delta_rule_backward",
    "gated_delta_rule_stages",
    "gated_rms_norm",
    "gdn_decode_step",
    "gdn_gates",
    "norm_rope",
    "rope",
    "rope_backward",
    "rope_exact_angles",
    "rope_frequencies",
    "rope_tables",
    "tri_inverse",
    "tri_solve",
]
