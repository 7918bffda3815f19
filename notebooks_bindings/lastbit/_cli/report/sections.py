"""Which sections a report has, in order, and which it lacks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import TypeAlias

from lastbit import cases
from lastbit import studies as public
from lastbit._base.tabular import listed, number
from lastbit._evidence import headline as _headline
from lastbit._ops.registry import SPECS
from lastbit._ops.spec import Keywords
from lastbit.studies import Study, _kernel, _map, _safety, _what_if

from .request import OPS, Request

Section: TypeAlias = Callable[[Mapping[str, Study]], Study]
"""It takes the sections before it."""


def headline(rows: Sequence[_headline.Row]) -> Study:
    apart = [row.op for row in rows if row.differing != 0]
    if apart:
        parity = f"lastbit's bits differ from HF eager's for {listed(apart)}"
    else:
        parity = f"all {sum(row.elements for row in rows):,} results have HF eager's Hopper bits"
    gains = [gain for row in rows if (gain := row.speed_up())]
    speed = (
        f", at {number(min(gains))} to {number(max(gains))} times eager's speed"
        if len(gains) == len(rows)
        else ""
    )
    return Study(
        "Parity, error and time",
        f"On this {rows[0].device}, {parity}{speed}.",
        "The shapes are Qwen3.5's. Eager's bits are those of a Hopper GPU, taken live or from a "
        "recording, as the reference column says; where they differ from a recording, which is a "
        "hash, there is no count. The error is that of the first result, against the oracle. "
        "Eager is timed on the same device. A time is the median of three rounds, and its spread "
        "is the share by which the furthest round is off. These inputs do not depend on the "
        "report's seed.",
        {},
        {"headline": list(map(asdict, rows))},
    )


def _generated(op: str, asked: Request) -> list[cases.Case]:
    """They stand in for the user's cases, where there is only a plan or a kernel."""
    kernel = asked.kernels.get(op)
    if kernel is None and not (op == "gated_delta_rule" and asked.plans):
        return []
    kinds: dict[str, Mapping[str, Keywords]] = {
        "rope": {"random values": {}},
        "gated_delta_rule": _what_if.INPUTS,
        "tri_inverse": {"random keys": {}, "correlated keys": {"similarity": 0.8}},
    }
    fitting = {} if op == "tri_inverse" else _kernel.fitting(op, kernel)
    generate = partial(SPECS[op].generate, seed=asked.seed, **fitting)
    return [cases.Case(op, f"generated {name}", generate(**x)) for name, x in kinds[op].items()]


def yours(asked: Request) -> dict[str, Section]:
    """The sections on the user's cases, plans and kernels."""
    rope, rule, inverse = map(asked.kernels.get, OPS)
    rope_cases, rule_cases, inverse_cases = (asked.cases[x] or _generated(x, asked) for x in OPS)
    found: dict[str, Section] = {}
    if rule_cases:
        found["your_gdn"] = lambda _: public.gdn_cases(rule_cases, *asked.plans, kernel=rule)
    if rope_cases:
        found["your_rope"] = lambda _: public.rope_cases(rope_cases, kernel=rope)
    if inverse_cases:
        found["your_inverse"] = lambda _: public.inverse_cases(inverse_cases, kernel=inverse)
    if asked.plans:
        costs = partial(public.what_if, *asked.plans, together=True, seed=asked.seed)
        found["your_plans"] = lambda _: replace(costs(), title="Your plans, on generated inputs")
    return found


def answer(done: Mapping[str, Study], asked: Request) -> dict[str, Study]:
    """The first section, if anything was judged."""
    rows = [row for study in done.values() for row in study.tables.get("answers", ())]
    if not rows:
        return {}
    doubtful = [row for row in rows if not row["safe"]]
    safe = [row["subject"] for row in rows if row not in doubtful]
    words = [_safety.in_words(row) for row in doubtful]
    if safe:
        words.append(f"Safe on every case that was run: {'; '.join(safe)}.")
    if any(str(row.get("case")).startswith("generated ") for row in rows):
        words.append("Generated inputs stand in where you gave no cases.")
    if asked.skipped:
        words.append(f"Files that were skipped: {len(asked.skipped):,}.")
    return {"answer": Study("The answer", "\n".join(words), _safety.MEANING, {}, {"answers": rows})}


def _map_with_heads(done: Mapping[str, Study], asked: Request) -> Study:
    study = public.gdn_map(kernel=asked.kernels.get("gated_delta_rule"), seed=asked.seed)
    if not asked.cases["gated_delta_rule"]:
        return study
    dots = partial(_map.draw, study.tables["errors"], done["your_gdn"].tables["heads"])
    return replace(study, _plots={**study._plots, "Your heads, as dots on that map": dots})


def survey(asked: Request) -> dict[str, Section]:
    seed = asked.seed
    rope, rule, inverse = map(asked.kernels.get, OPS)
    return {
        "rope_rounding": lambda _: public.rope_rounding(kernel=rope, seed=seed),
        "rope_angles": lambda _: public.rope_angles(
            asked.config, layer_type=asked.layer_type, seed=seed
        ),
        "gdn_length": lambda _: public.gdn_length(kernel=rule, seed=seed),
        "gdn_gaps": lambda _: public.gdn_gaps(seed=seed),
        "gdn_map": lambda done: _map_with_heads(done, asked),
        "gdn_stages": lambda _: public.gdn_stages(seed=seed),
        "gdn_gradients": lambda _: public.gdn_gradients(seed=seed),
        "what_if": lambda _: public.what_if(seed=seed),
        "inverse": lambda _: public.inverse(kernel=inverse, seed=seed),
    }


def left_out(asked: Request, rows: Sequence[_headline.Row]) -> list[str]:
    """`rows` are the headline's, of which there are none without the survey."""
    no_kernel = [op for op in OPS if op not in asked.kernels]
    no_cases = [op for op in OPS[:2] if not asked.cases[op]]
    parts = {
        "The general survey: there was --no-survey.": not rows,
        "The GPU kernels: they need a GPU, torch and a build with CUDA.": any(
            row.device == "CPU" for row in rows
        ),
        "A live comparison with HF eager: its bits come from a recording.": any(
            row.reference != "live" for row in rows
        ),
        "Eager's times: they need torch and transformers.": any(
            row.eager_microseconds is None for row in rows
        ),
        "Your model's RoPE angles: there was no --config, so Qwen3.5's stand in.": rows
        and not asked.config,
        "Your plans for a GDN kernel: there was no --plan.": not asked.plans,
        f"Your inputs of {' and '.join(no_cases)}: there were no such --cases.": no_cases,
        f"Your kernel for {', '.join(no_kernel)}: there was no such --kernel.": no_kernel,
    }
    skipped = [f"The file {str(path)!r}: {reason}." for path, reason in asked.skipped.items()]
    return [part for part, missing in parts.items() if missing] + skipped
