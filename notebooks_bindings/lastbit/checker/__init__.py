"""Gives a kernel a verdict that says whether it is right and, if it is not, why.

`check` calls the kernel itself. `export_cases` and `verify_cases` serve a back end that Python
cannot call. `define` makes an op of your own, and `adapters` has other libraries' kernels.
"""

from lastbit._base.public import publish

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
publish(__name__)
