"""Seeded inputs for each op, as dicts of NumPy arrays that can be passed on as keywords.

They come from an integer random stream and exactly rounded operations only, so a seed gives the
same bits on every machine. The recorded results in the tests depend on those bits.
`save` and `load` keep one case, generated or captured, in a safetensors file.
"""

from ._evidence.case_file import Case, load, save
from ._ops.conv.cases import causal_conv1d
from ._ops.draws import random, to_torch
from ._ops.gates.cases import gdn_gates
from ._ops.gdn.cases import gated_delta_rule
from ._ops.inverse.cases import tri_inverse
from ._ops.norm.cases import gated_rms_norm, norm_rope
from ._ops.positions.cases import rope_positions
from ._ops.rope.cases import rope
from ._ops.step.cases import gdn_decode_step

__all__ = [
    "Case",
    "causal_conv1d",
    "gated_delta_rule",
    "gated_rms_norm",
    "gdn_decode_step",
    "gdn_gates",
    "load",
    "norm_rope",
    "random",
    "rope",
    "rope_positions",
    "save",
    "to_torch",
    "tri_inverse",
]
