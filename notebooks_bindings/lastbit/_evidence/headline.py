"""The three ops at Qwen3.5's shapes: parity with HF eager, error against the oracle, and time."""

import math
from dataclasses import dataclass
from typing import Any

from lastbit import oracle
from lastbit._base import machine, timing
from lastbit._base.arrays import Array
from lastbit._base.compare import compare
from lastbit._base.profiles import DEFAULT_PROFILE, profile_for
from lastbit._base.tabular import as_text
from lastbit._base.timing import duration
from lastbit._hf import eager

from . import recorded
from .trials import Trial

GPU_TOKENS = 8192
CPU_TOKENS = 512
_HEADS = 32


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


def trials(tokens: int) -> dict[tuple[str, str], Trial]:
    """By the op's name and a description of the shape."""
    rope = {"tokens": tokens, "heads": 16, "key_heads": 4, "head_size": 256, "rotary_size": 64}
    decode = {"batch": tokens // 128, "tokens": 1, "heads": _HEADS, "with_state": True}
    matrices = _HEADS * tokens // 64
    return {
        ("RoPE", f"T{tokens}, 16/4 heads, 64 of 256"): Trial("rope", rope),
        ("GDN prefill", f"T{tokens}, 32 heads of 128"): Trial(
            "prefill", {"tokens": tokens, "heads": _HEADS}
        ),
        ("GDN decode", f"B{decode['batch']}, 32 heads of 128"): Trial("decode", decode),
        ("inverse", f"{matrices} of 64x64"): Trial("inverse", {"count": matrices}),
    }


def _truth(trial: Trial, inputs: dict[str, Any]) -> Array:
    if trial.op == "inverse":
        return oracle.tri_inverse(**inputs)
    return (oracle.rope if trial.op == "rope" else oracle.gated_delta_rule)(**inputs)[0]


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
    eager_call = (
        timing.bare_solve(**inputs)
        if with_eager and trial.op == "inverse"
        else lambda: trial.eager(inputs)
    )
    return Row(
        op=op,
        shape=shape,
        device=gpu or "CPU",
        elements=sum(math.prod(x.shape) for x in results),
        differing=differing,
        reference="live" if live else "recorded",
        rel_l2_error=compare(results[0], _truth(trial, inputs)).rel_l2_error,
        microseconds=timer(lambda: trial.ours(inputs), 0.1),
        eager_microseconds=timer(eager_call, 0.1) if with_eager else None,
    )


def measure() -> list[Row]:
    """On the GPU if there is one. Eager's bits are taken live there if transformers has the default
    profile's arithmetic; on a CPU eager has other bits, so they come from a recording."""
    gpu = machine.gpu_name()
    live = gpu is not None and eager.available() and profile_for() == DEFAULT_PROFILE
    chosen = trials(GPU_TOKENS if gpu else CPU_TOKENS)
    return [_measure(op, shape, trial, gpu, live) for (op, shape), trial in chosen.items()]


def format_table(rows: list[Row]) -> str:
    table = [
        {
            "op": row.op,
            "shape": row.shape,
            "elements off eager's bits": f"{'some' if row.differing is None else row.differing} "
            f"of {row.elements:,} ({row.reference})",
            "error vs oracle": f"{row.rel_l2_error:.1e}",
            "time": duration(row.microseconds),
            "eager": "not run"
            if row.eager_microseconds is None
            else duration(row.eager_microseconds),
            "speed-up": ""
            if row.eager_microseconds is None
            else f"{row.eager_microseconds / row.microseconds:.1f}x",
        }
        for row in rows
    ]
    notes = [f"Device: {rows[0].device}. The error is relative L2; BF16's own rounding is 1.7e-03."]
    if rows[0].reference == "recorded":
        made = recorded.load(DEFAULT_PROFILE).versions
        notes.append(f"Recorded with transformers {made['transformers']} on an {made['gpu']}.")
    if rows[0].eager_microseconds is None:
        notes.append("Eager was not timed: that needs torch and transformers.")
    return "\n".join((as_text(table), "", *notes))
