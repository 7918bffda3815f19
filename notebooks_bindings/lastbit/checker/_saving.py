"""Saves each finding's case, so that it can be replayed."""

import os
import tempfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

from lastbit._evidence import case_file
from lastbit._evidence.case_file import Case, PathLike

from ._diagnosis.shrink import shrink
from ._grading.examination import Examination
from ._kernel import Kernel
from ._trial import Fault
from ._verdict import Finding

SaveTo: TypeAlias = PathLike | Literal[False] | None


class Saver:
    """Turns faults into findings, each with its case, shrunk if the kernel can be called."""

    def __init__(self, save_to: SaveTo, kernel: Kernel | None) -> None:
        if not (save_to is None or save_to is False or isinstance(save_to, str | os.PathLike)):
            raise TypeError(f"save_to: got {save_to!r}, wanted a folder, None or False")
        if save_to and Path(save_to).is_file():
            raise NotADirectoryError(f"save_to: got the file {save_to}, wanted a folder")
        self.save_to = save_to
        self.kernel = kernel

    def __call__(self, examination: Examination, fault: Fault) -> Finding:
        op, trial = examination.op, fault.trial
        finding = Finding(fault.part, fault.kind, fault.name, fault.evidence, None, None)
        if trial is None:
            return finding
        if self.kernel and fault.shown_by and len(examination.outcomes) > 1:
            with examination.attempting("shrink a case"):
                trial = shrink(op, self.kernel, trial, fault.shown_by)
        contract = op.contract.options() | (
            {"precision": fault.precision} if fault.precision else {}
        )
        notes = {"trial": trial.notes(), "contract": contract}
        inputs = {n: x.copy() if isinstance(x, np.ndarray) else x for n, x in trial.inputs.items()}
        case = Case(op.name, f"{fault.kind}: {fault.name}", inputs, notes)
        if self.save_to is False:
            return replace(finding, case=case)
        self.save_to = self.save_to or tempfile.mkdtemp(prefix="lastbit-")
        # The digest keeps another kernel's or seed's case from taking this one's place.
        digest = zlib.crc32(repr((notes, fault.evidence)).encode())
        name = f"{op.name}-{fault.name.replace(' ', '-')}-{digest:08x}.safetensors"
        try:
            return replace(finding, case=case, path=case_file.write(Path(self.save_to, name), case))
        except OSError as error:  # the verdict is worth more than the file
            return replace(finding, case=case, evidence=f"{fault.evidence}\nNot saved: {error}")
