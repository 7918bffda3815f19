"""The ops around the rule: RoPE, the convolution, the gates and the norms.

Each op's spec gives its generator, its twin and its oracle, so one measurement serves them all.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from lastbit._base.arrays import FLOAT_DTYPES, Array
from lastbit._base.compare import compare
from lastbit._base.profiles import parity_unwarned
from lastbit._base.progress import Progress
from lastbit._base.tabular import Row, listed, number, percent
from lastbit._evidence.trials import results_in
from lastbit._ops.registry import SPECS
from lastbit.checker._ops.rope.op import head_axis_of

from . import _cases, _heads, _kernel, _plot, _safety
from ._cases import Cases
from ._kernel import Kernel
from ._plans import EAGER
from ._safety import CHANNELS, Tally
from ._shared import KERNEL, RESULTS, Inputs, distinct, select, steps, with_defaults, worst
from ._study import Study, study

TITLES = {
    "rope": "RoPE",
    "causal_conv1d": "convolution",
    "gdn_gates": "gates",
    "gated_rms_norm": "gated norm",
    "norm_rope": "norm and RoPE",
    "rope_positions": "RoPE from positions",
}
RECIPES = {
    "once": "rounding only the exact result",
    "wide": "FP32 with one cast at the end",
    "narrow": "FP32 parameters and results stored in 16 bits",
}
_RECIPES = (
    "The recipe wide computes in FP32 and casts once, as a fused kernel does. The recipe narrow "
    "stores in the inputs' dtype whatever HF keeps in FP32 (A_log, dt_bias, g, a norm's weight or "
    "inv_freq), and is left out where there is nothing of that kind."
)

# For the survey: the op, its generator's keywords, and its own.
_SAMPLES: dict[str, tuple[str, Inputs, Inputs]] = {
    "convolution": ("causal_conv1d", {"channels": 512}, {}),
    "the gate g": ("gdn_gates", {"heads": 16, "parameter_dtype": "float32"}, {}),
    "KDA's gate g": (
        "gdn_gates",
        {"channels": 32, "parameter_dtype": "float32"},
        {"softplus": "log"},
    ),
    "gated norm": ("gated_rms_norm", {}, {}),
    "norm and RoPE": ("norm_rope", {"heads": 2, "head_size": 256, "rotary_size": 64}, {}),
    "RoPE from positions to 4,095": ("rope_positions", {"heads": 2, "largest_position": 4095}, {}),
    "RoPE from positions to 262,143": ("rope_positions", {"heads": 2}, {}),
}
_TOKENS = 256


def _twin(op: str, inputs: Inputs) -> tuple[Array, ...]:
    [mode, *_] = SPECS[op].modes.values()
    with parity_unwarned():  # outside the envelope the class of error is the same
        return results_in(mode.ours(**inputs))[: len(RESULTS[op])]


def _truth(op: str, inputs: Inputs) -> tuple[Array, ...]:
    return results_in(SPECS[op].oracle(**inputs, progress=False))


def _dtype_of(op: str, inputs: Inputs) -> str:
    """That of the first input."""
    return str(inputs[next(iter(RESULTS[op].values()))].dtype.name)


def _recipes(op: str, inputs: Inputs, eager: tuple[Array, ...]) -> Iterator[tuple[str, Array]]:
    """The results of other ways to round, in the dtypes of eager's."""
    dtype = _dtype_of(op, inputs)
    floats = {
        name: x
        for name, x in inputs.items()
        if isinstance(x, np.ndarray) and x.dtype.name in FLOAT_DTYPES
    }

    def like_eager(results: tuple[Array, ...]) -> tuple[Array, ...]:
        return tuple(x.astype(y.dtype) for x, y in zip(results, eager, strict=True))

    def narrowed(x: Array) -> Array:
        return x.astype(dtype).astype(x.dtype)

    if op == "rope":
        yield "once", like_eager(_twin(op, inputs | {"rounding": "once"}))
        return
    wide = {name: x.astype(np.float32) for name, x in floats.items()}
    yield "wide", like_eager(_twin(op, inputs | wide))
    if any(x.itemsize > np.dtype(dtype).itemsize for x in (*floats.values(), *eager)):
        results = _twin(op, inputs | {name: narrowed(x) for name, x in floats.items()})
        yield "narrow", tuple(map(narrowed, results))


def _by_token(op: str, x: Array, inputs: Inputs) -> Array:
    """A result as [sequences, tokens, heads, width]."""
    if op == "causal_conv1d":
        padded = np.pad(x.swapaxes(1, 2), ((0, 0), (0, 0), (0, -x.shape[1] % CHANNELS)))
        return padded.reshape(*padded.shape[:2], -1, CHANNELS)
    if op == "gdn_gates":
        return x.reshape(*(1, 1, *inputs["b"].shape)[-3:], -1)
    if x.ndim < 4:  # there is no telling its heads from its tokens
        return x.reshape(1, -1, 1, x.shape[-1])
    if op == "gated_rms_norm":
        return x
    heads_first = (head_axis_of(inputs) if op == "rope" else inputs.get("unsqueeze_dim")) != 2
    return x.swapaxes(1, 2) if heads_first else x


def _measure(tally: Tally, origin: Row, op: str, inputs: Inputs, kernel: Kernel) -> Iterator[Row]:
    """Adds each recipe to the tally, and yields a row for each of its results."""
    true, eager = _truth(op, inputs), _twin(op, inputs)
    by_token = partial(_by_token, op, inputs=inputs)
    limits = [
        tally.limits(by_token(x), by_token(y), _dtype_of(op, inputs))
        for x, y in zip(true, eager, strict=True)
    ]
    found = {EAGER: eager, **dict(_recipes(op, inputs, eager))}
    for recipe, results in (found | _kernel.results(op, kernel, inputs)).items():
        for i, (part, x) in enumerate(zip(RESULTS[op], results, strict=False)):
            tally.add(recipe, origin | {"sequence": 0, "part": part}, limits[i], by_token(x))
            error, in_worst_head = tally.errors(recipe, origin["number"], part)
            x = x.astype(eager[i].dtype, copy=False)
            bits = f"u{x.itemsize}"
            yield origin | {
                "recipe": recipe,
                "part": part,
                "error": error,
                "worst_head_error": in_worst_head,
                "misrounded_share": compare(x, true[i]).differing_share,
                "differing_share": float(np.mean(x.view(bits) != eager[i].view(bits))),
            }


def try_out(op: str, inputs: Inputs, kernel: Kernel) -> None:
    """Raises at once what the case's study would raise."""
    if "state_indices" in inputs:
        raise ValueError("case: got a pool of states, wanted one state for each sequence")
    _twin(op, inputs)
    _kernel.results(op, kernel, inputs)


@study
def layer_cases(
    op: str, cases: Cases, *, kernel: Kernel = None, progress: Progress = True
) -> Study:
    """Whether `kernel` is safe on every token of an op's cases, and how many bits are not eager's.

    Args:
        op: "rope", "causal_conv1d", "gdn_gates", "gated_rms_norm", "norm_rope" or "rope_positions".
        kernel: Without one, other recipes for rounding are judged in its place.
    """
    if op not in TITLES:
        raise ValueError(f"op: got {op!r}, wanted one of {', '.join(TITLES)}")
    tally, origins, rows = Tally(), [], list[Row]()
    for origin, inputs in _cases.opened(cases, (op,), progress):
        with _cases.naming(origin["case"]):
            rows += _measure(tally, origin, op, inputs, kernel)
        origins.append(origin)
    recipes, title = distinct(rows, "recipe"), TITLES[op]
    subjects = {KERNEL: f"Your {op} kernel"} if kernel else {}
    subjects = subjects or {x: f"The recipe {x} for {op} ({RECIPES[x]})" for x in recipes[1:]}
    answers = [_safety.answer(subject, tally.heads(x)) for x, subject in subjects.items()]
    own = worst(select(rows, recipe=EAGER), "worst_head_error")
    other = next(iter(subjects))
    peak = worst(select(rows, recipe=other), "differing_share")
    share = f"up to {percent(peak['differing_share'])} of the elements"
    noun = f"block of {CHANNELS} channels" if op == "causal_conv1d" else "head"
    summary = (
        f"On every token of {_cases.counted(cases, op)}, HF eager's error reaches "
        f"{number(own['worst_head_error'])} in one {noun}, and "
        f"{KERNEL if kernel else f'the recipe {other}'} differs from HF eager in "
        f"{share if peak['differing_share'] else 'no bit'}."
    )
    return Study(
        f"Your cases: {title}",
        "\n".join([*map(_safety.in_words, answers), summary, *tally.note()]),
        f"HF eager is lastbit's twin, with the case's options. {_RECIPES * (op != 'rope')} The "
        "misrounded share is against the oracle, rounded once, and the differing share is against "
        f"HF eager. {_safety.MEANING}",
        {"op": op, "files": _cases.files(cases), **_safety.SETTINGS},
        {"answers": answers, "errors": rows, "by head": tally.table("recipe")},
        _heads.plots(tally, recipes, origins, noun),
        notes=tuple(tally.note()),
    )


@study
def layer_ops(*, seed: int = 0, progress: Progress = True) -> Study:
    """How accurate HF eager's convolution, gates, norms and RoPE from positions are, and what a
    fused kernel or 16-bit parameters would change."""
    rows = []
    settings: Row = {"seed": seed, **_safety.SETTINGS}
    samples = steps(list(_SAMPLES.items()), progress, "the layer's ops")
    for name, (op, keywords, options) in samples:
        tally, keywords = Tally(), keywords | {"tokens": _TOKENS, "seed": seed}
        inputs = SPECS[op].generate(**keywords) | options
        for row in list(_measure(tally, {"number": 1, "case": name}, op, inputs, None)):
            if row["part"] == next(iter(RESULTS[op])):  # no recipe changes beta, and k is like q
                del row["number"], row["case"]
                safe = _safety.answer(name, tally.heads(row["recipe"]))["safe"]
                rows.append({"result": name, "op": op} | row | {"safe": safe})
        settings[name] = with_defaults(SPECS[op].generate, keywords) | options
    return Study(
        "The layer's other ops",
        _finding(rows),
        f"The inputs are {_TOKENS} random tokens in BF16, and A_log and dt_bias are FP32. KDA's "
        "gates have a value for each channel, and take softplus as log(1 + exp(x)). Errors are "
        f"those of the worst head, against the oracle. {_RECIPES} {_safety.MEANING}",
        settings,
        {"errors": rows},
        {"Error of each op, and the share of its bits that are not eager's": partial(_draw, rows)},
    )


def _finding(rows: list[Row]) -> str:
    own = worst(select(rows, recipe=EAGER), "worst_head_error")
    fused = worst(select(rows, recipe="wide"), "differing_share")
    words = [
        f"HF eager's error is at most {number(own['worst_head_error'])} ({own['result']}). A "
        f"kernel that works in FP32 and casts once differs from it in up to "
        f"{percent(fused['differing_share'])} of the elements ({fused['result']})."
    ]
    for recipe in distinct(unsafe := select(rows, safe=False), "recipe"):
        errors = listed(
            f"{number(row['worst_head_error'])} ({row['result']})"
            for row in select(unsafe, recipe=recipe)
        )
        words.append(f"Not safe: the recipe {recipe} ({RECIPES[recipe]}), which errs by {errors}.")
    return "\n".join(words)


def _draw(rows: list[Row]) -> Figure:
    results = distinct(rows, "result")
    figure, (errors, bits) = _plot.panels(1, 2, 1.4 + 0.3 * len(results), sharey=True)
    scale = _plot.column(rows, "worst_head_error")
    hold = _plot.log_axis(errors, "x", f"{_plot.ERROR} of the worst head", scale)
    for index, recipe in enumerate(distinct(rows, "recipe")):
        own, look = select(rows, recipe=recipe), _plot.marks(index)
        y = [results.index(row["result"]) for row in own]
        errors.plot(hold(_plot.column(own, "worst_head_error")), y, label=recipe, **look)
        if recipe != EAGER:
            bits.plot(100 * np.array(_plot.column(own, "differing_share")), y, **look)
    errors.set_yticks(range(len(results)), results)
    errors.set_ylim(len(results) - 0.5, -0.5)
    bits.set(xlabel="elements that are not HF eager's bits (%)", xlim=(-3, 103))
    bits.grid(color=_plot.GRID)
    _plot.legend(figure)
    return figure
