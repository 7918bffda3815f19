"""Gives a RoPE, gated-delta-rule or triangular-inverse kernel a verdict that says why it is wrong.

`check` calls the kernel itself. `export_cases` and `verify_cases` serve a back end that Python
cannot call.
"""

from . import adapters
from ._check import check, declare, replay
from ._exchange import export_cases, verify_cases
from ._ops.own.define import define
from ._verdict import Accuracy, Coverage, Finding, Part, Verdict

__all__ = [
    "Accuracy",
    "Coverage",
    "Finding",
    "Part",
    "Verdict",
    "adapters",
    "check",
    "declare",
    "define",
    "export_cases",
    "replay",
    "verify_cases",
]
