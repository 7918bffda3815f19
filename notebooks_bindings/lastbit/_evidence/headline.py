"""The ops at Qwen3.5's shapes: parity with HF eager, error against the oracle, and time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from lastbit._base import eager, machine, timing
from lastbit._base.compare import compare
from lastbit._base.profiles import DEFAULT_PROFILE, profile_for
from lastbit._base.tabular import as_text
from lastbit._base.timing import duration
from lastbit._ops.registry import MODES, SPEC_OF_MODE

from . import recorded
from .trials import Trial, results_in

GPU_TOKENS = 8192
CPU_TOKENS = 512


@dataclass(frozen=True)
class Row:
    op: str
    shape: str
    device: str
    elements: int
    differing: int | None
    """Elements whose bits are not eager's; None if only a hash says that some are not."""
    reference: str
    """Where eager's bits came from: "live" or "recorded"."""
    rel_l2_error: float
    """Against the oracle, of the first result."""
    microseconds: float
    eager_microseconds: float | None
    """On the same device; None if torch or transformers is not installed."""
    spread: float = 0.0
    eager_spread: float = 0.0
    busy: bool = False
    """Whether other work shared the CPU on which the two were timed."""

    def speed_up(self) -> float | None:
        """None unless both were timed undisturbed, and the rounds of each agree."""
        unsteady = max(self.spread, self.eager_spread) > timing.AGREEMENT
        if self.eager_microseconds is None or unsteady or self.busy:
            return None
        return self.eager_microseconds / self.microseconds


def trials(tokens: int) -> dict[tuple[str, str], Trial]:
    """By the op's name and a description of the shape."""
    rows = {name: mode.headline(tokens) for name, mode in MODES.items() if mode.headline}
    return {(row.title, row.shape): Trial(name, row.case) for name, row in rows.items()}


def _measure(op: str, shape: str, trial: Trial, gpu: str | None, live: bool) -> Row:
    with_eager = eager.available()
    inputs = trial.inputs("cuda" if gpu else "cpu" if with_eager else None)
    results = trial.ours(inputs)
    differing: int | None
    if live:
        differing = sum(
            compare(*pair).differing for pair in zip(results, trial.eager(inputs), strict=True)
        )
    else:
        (entry,) = (e for e in recorded.load(DEFAULT_PROFILE).entries if e.trial == trial)
        differing = 0 if entry.matches(results) else None
    timer = timing.on_gpu if gpu else timing.on_cpu
    eager_calls = [MODES[trial.op].contenders(inputs)["eager"]()] if with_eager else []
    busy = not gpu and timing.cpu_is_busy()
    (ours, spread), *others = timing.in_rounds(timer, lambda: trial.ours(inputs), *eager_calls)
    busy = busy or (not gpu and timing.cpu_is_busy())
    theirs, eager_spread = others[0] if others else (None, 0.0)
    truth = results_in(SPEC_OF_MODE[trial.op].oracle(**inputs))
    return Row(
        op=op,
        shape=shape,
        device=gpu or "CPU",
        elements=sum(math.prod(x.shape) for x in results),
        differing=differing,
        reference="live" if live else "recorded",
        rel_l2_error=compare(results[0], truth[0]).rel_l2_error,
        microseconds=ours,
        eager_microseconds=theirs,
        spread=spread,
        eager_spread=eager_spread,
        busy=busy,
    )


def measure() -> list[Row]:
    """On the GPU if there is one. Eager's bits are taken live there if transformers has the default
    profile's arithmetic; on a CPU eager has other bits, so they come from a recording."""
    gpu = machine.gpu_name()
    live = gpu is not None and eager.available() and profile_for() == DEFAULT_PROFILE
    chosen = trials(GPU_TOKENS if gpu else CPU_TOKENS)
    return [_measure(op, shape, trial, gpu, live) for (op, shape), trial in chosen.items()]


def cells(rows: Sequence[Row]) -> list[dict[str, object]]:
    return [
        {
            "op": row.op,
            "shape": row.shape,
            "elements off eager's bits": f"{'some' if row.differing is None else row.differing} "
            f"of {row.elements:,} ({row.reference})",
            "error vs oracle": f"{row.rel_l2_error:.1e}",
            "time": duration(row.microseconds, row.spread),
            "eager": row.eager_microseconds and duration(row.eager_microseconds, row.eager_spread),
            "speed-up": (gain := row.speed_up()) and f"{gain:.1f}x",
        }
        for row in rows
    ]


def untimed(rows: Sequence[Row]) -> str:
    """Why a speed-up is missing, if one is."""
    if rows[0].eager_microseconds is None:
        return "Eager was not timed: that needs torch and transformers."
    if all(row.speed_up() for row in rows):
        return ""
    cause = "other work shared the CPU, or " * any(row.busy for row in rows)
    return f"A speed-up is left out where {cause}three rounds of timing disagree."


def format_table(rows: list[Row]) -> str:
    notes = [f"Device: {rows[0].device}. The error is relative L2; BF16's own rounding is 1.7e-03."]
    if rows[0].reference == "recorded":
        made = recorded.load(DEFAULT_PROFILE).versions
        notes.append(f"Recorded with transformers {made['transformers']} on an {made['gpu']}.")
    return "\n".join((as_text(cells(rows)), "", *notes, untimed(rows))).rstrip()
