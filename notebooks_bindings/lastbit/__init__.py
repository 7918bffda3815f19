"""Oracles, bit-exact kernels and a checker for RoPE, the gated delta rule and its inverse.

The ops take torch tensors or NumPy arrays, and return the kind that came in, on the same device. On
the CPU and on the GPU their bits are the same: those of eager, which is the plain torch code in
Hugging Face (HF) transformers, on a Hopper GPU. A call for which that is not promised warns.

    rope, chunk_gated_delta_rule, ...   the ops, with eager's bits
    oracle                              the same ops' true values
    compare                             how two arrays differ
    check                               whether your kernel is right, and if not, why
    patch, capture, diff_captures       lastbit inside an HF model
    simulate, studies                   what another precision or method would cost
    cases                               seeded inputs, and files of inputs

In shapes, B is the batch, T the tokens, N the sequences, H the heads and D a head's size. The gated
delta rule has Hk key heads of size K, and Hv value heads of size V.
"""

import importlib.util
from typing import TYPE_CHECKING

from . import _core, cases, oracle, simulate
from ._base.compare import Comparison, Difference, assert_bit_equal, compare
from ._base.headers import get_include
from ._base.profiles import ParityWarning, profile_for
from ._base.public import adopt, publish
from ._evidence.diff import diff_captures
from ._ops.conv.call import causal_conv1d, causal_conv1d_update
from ._ops.gates.call import gdn_gates
from ._ops.gdn.backward import chunk_gated_delta_rule_backward
from ._ops.gdn.call import chunk_gated_delta_rule, gated_delta_rule, recurrent_gated_delta_rule
from ._ops.inverse.call import tri_inverse
from ._ops.norm.call import gated_rms_norm, norm_rope
from ._ops.positions.call import rope_positions
from ._ops.rope.call import rope, rope_backward
from ._ops.step.call import gdn_decode_step
from ._ops.tables.config import rope_config

if TYPE_CHECKING:
    from . import checker, studies
    from ._hf.capture import capture
    from ._hf.patch import patch
    from ._ops.tables.call import rope_tables
    from .checker import check

__version__: str = _core.version

# Imported on first use: they bring in torch, transformers or matplotlib.
_LAZY = {
    "capture": "._hf.capture",
    "check": ".checker",
    "patch": "._hf.patch",
    "rope_tables": "._ops.tables.call",
}
_LAZY_MODULES = ("checker", "studies")

__all__ = [
    "Comparison",
    "Difference",
    "ParityWarning",
    "assert_bit_equal",
    "capture",
    "cases",
    "causal_conv1d",
    "causal_conv1d_update",
    "check",
    "checker",
    "chunk_gated_delta_rule",
    "chunk_gated_delta_rule_backward",
    "compare",
    "diff_captures",
    "gated_delta_rule",
    "gated_rms_norm",
    "gdn_decode_step",
    "gdn_gates",
    "get_include",
    "norm_rope",
    "oracle",
    "patch",
    "profile_for",
    "recurrent_gated_delta_rule",
    "rope",
    "rope_backward",
    "rope_config",
    "rope_positions",
    "rope_tables",
    "simulate",
    "studies",
    "tri_inverse",
]
if importlib.util.find_spec("torch") is None:  # `import *` and help() would fail on these
    __all__.remove("capture")
    __all__.remove("patch")
publish(__name__)


def __getattr__(name: str) -> object:
    if name in _LAZY_MODULES:
        return importlib.import_module(f".{name}", __name__)
    if name not in _LAZY:
        raise AttributeError(f"module 'lastbit' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(_LAZY[name], __name__), name)
    adopt(globals()[name], __name__)
    return globals()[name]
