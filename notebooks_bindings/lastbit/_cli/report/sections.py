"""Which sections a report has, in order, and which it lacks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import TypeAlias

from lastbit import studies as public
from lastbit._base.tabular import listed, number
from lastbit._evidence import headline as _headline
from lastbit.studies import Study

from . import yours
from .gaps import gaps
from .request import OPS, Request

Section: TypeAlias = Callable[[Mapping[str, Study]], Study]
"""It takes the sections before it."""


def headline(rows: Sequence[_headline.Row]) -> Study:
    apart = [row.op for row in rows if row.differing != 0]
    if apart:
        parity = f"lastbit's bits differ from HF eager's for {listed(apart)}"
    else:
        parity = f"all {sum(row.elements for row in rows):,} results have HF eager's Hopper bits"
    gains = [row.eager_microseconds / row.microseconds for row in rows if row.eager_microseconds]
    speed = (
        f", at {number(min(gains))} to {number(max(gains))} times eager's speed" if gains else ""
    )
    return Study(
        "Parity, error and time",
        f"On this {rows[0].device}, {parity}{speed}.",
        "The shapes are Qwen3.5's. Eager's bits are those of a Hopper GPU, taken live or from a "
        "recording, as the reference column says; where they differ from a recording, which is a "
        "hash, there is no count. The error is that of the first result, against the oracle. "
        "Eager is timed on the same device. These inputs do not depend on the report's seed.",
        {},
        {"headline": list(map(asdict, rows))},
    )


def studies(asked: Request) -> dict[str, Section]:
    seed = asked.seed
    rope, rule, inverse = map(asked.kernels.get, OPS)
    rope_files, rule_files, inverse_files = (asked.cases[op] for op in OPS)
    found: dict[str, Section] = {
        "rope_rounding": lambda _: public.rope_rounding(kernel=rope, seed=seed),
        "rope_angles": lambda _: public.rope_angles(
            asked.config, layer_type=asked.layer_type, seed=seed
        ),
        "gdn_length": lambda _: public.gdn_length(kernel=rule, seed=seed),
        "gdn_gaps": lambda _: gaps(seed),
        "gdn_map": lambda _: public.gdn_map(kernel=rule, seed=seed),
        "gdn_stages": lambda _: public.gdn_stages(seed=seed),
        "what_if": lambda _: public.what_if(seed=seed),
        "inverse": lambda _: public.inverse(kernel=inverse, seed=seed),
    }
    if asked.plans:
        found["your_plans"] = lambda _: replace(
            public.what_if(*asked.plans, seed=seed), title="Your plans"
        )
    if rope_files:
        found["your_rope"] = lambda _: yours.rope_cases(rope_files, rope)
    if rule_files:
        found["your_gdn"] = lambda done: yours.gdn_cases(rule_files, rule, done["gdn_map"])
    if matrices := rule_files + inverse_files:
        found["your_inverse"] = lambda done: yours.inverse_cases(matrices, inverse, done["inverse"])
    return found


def left_out(asked: Request, rows: Sequence[_headline.Row]) -> list[str]:
    no_kernel = [op for op in OPS if op not in asked.kernels]
    no_cases = [op for op in OPS[:2] if not asked.cases[op]]
    parts = {
        "The GPU kernels: they need a GPU, torch and a build with CUDA.": rows[0].device == "CPU",
        "A live comparison with HF eager: its bits come from a recording.": any(
            row.reference != "live" for row in rows
        ),
        "Eager's times: they need torch and transformers.": rows[0].eager_microseconds is None,
        "Your model's RoPE angles: there was no --config, so Qwen3.5's stand in.": not asked.config,
        "Your plans for a GDN kernel: there was no --plan.": not asked.plans,
        f"Your inputs of {' and '.join(no_cases)}: there were no such --cases.": no_cases,
        f"Your kernel for {', '.join(no_kernel)}: there was no such --kernel.": no_kernel,
    }
    return [part for part, missing in parts.items() if missing] + [
        f"The case {str(path)!r}: no study covers its op or its way of rotating."
        for path in asked.unusable
    ]
