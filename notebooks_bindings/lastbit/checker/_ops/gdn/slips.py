"""The gated delta rule with known slips inside it. Misread inputs are left to `_changes`."""

from collections.abc import Iterator
from functools import partial
from itertools import starmap

import numpy as np

from lastbit import oracle
from lastbit._base.arrays import Array
from lastbit.checker._readings import Alternative, Fit, Reading, factor_fit, number_in
from lastbit.checker._trial import Arrays, Outcome

from . import raw_gates, stage_slips, token_states
from .conventions import (
    EPSILON_FORMS,
    FLAG,
    NAMED_SCALES,
    PER_TOKEN,
    has_channel_gates,
    in_kernel_form,
    in_standard_form,
    normalised,
    with_gates,
)

_NO_L2NORM = "If it has no l2norm, declare lacks=['l2norm']."
_NO_STATE = "If it takes none, declare lacks=['initial_state']."
# entry, value, kind, name, text
_SLIPS = (
    ("gate", "multiplier", "convention", "gate space", "g is taken as the decay, not as its log"),
    ("gate", "log2", "convention", "gate space", "The decay is 2^g"),
    ("gate", "negated", "convention", "gate space", "The decay is exp(-g)"),
    ("gate", "log", "convention", "gate space", "g is taken as the log of the decay"),
    ("gate", "sigmoid", "formula", "gate form", "The decay is sigmoid(g)"),
    ("gate", "linear", "formula", "gate form", "The decay is 1 + g"),
    ("gate_factor", 0, "formula", "gate ignored", "g has no effect"),
    ("state_layout", "vk", "convention", "state transposed", "The state is [V, K], not [K, V]"),
    ("state_layout", "kv", "convention", "state transposed", "The state is [K, V], not [V, K]"),
    ("head_mapping", "tiled", "convention", "head mapping", "Value head h uses key head h % Hk"),
    ("head_mapping", "grouped", "convention", "head mapping", "Value heads are grouped, not tiled"),
    ("scale", 1, "convention", "scale", "q is not scaled: a caller must fold the scale into it"),
    *(("scale", x, "convention", "scale", f"q is scaled by {x}") for x in NAMED_SCALES),
    ("l2norm", "always", "flag", "l2norm forced", "q and k are normalised when the flag is off"),
    ("normalised", "", "formula", "l2norm ignored", f"{FLAG}=True has no effect", _NO_L2NORM),
    ("normalised", "k", "formula", "l2norm in part", "Only k is normalised, and not q"),
    ("normalised", "q", "formula", "l2norm in part", "Only q is normalised, and not k"),
    ("norm", "rms", "formula", "l2norm form", "q and k are divided by their RMS, not their norm"),
    ("norm", "square", "formula", "l2norm form", "q and k are divided by their squared norm"),
    ("norm", "heads", "formula", "l2norm form", "The norm is taken over all heads at once"),
    ("norm", "tokens", "formula", "l2norm form", "The norm is taken along the tokens"),
    ("epsilon", "root 0", "formula", "epsilon", "The l2norm has no epsilon"),
    ("delta", "none", "formula", "no delta correction", "What the state holds is not taken from v"),
    ("delta", "added", "formula", "delta sign", "What the state holds is added to v"),
    ("delta", "unscaled", "formula", "beta form", "beta scales v, but not what the state holds"),
    ("delta", "raw v", "formula", "beta form", "beta scales what the state holds, but not v"),
    ("delta", "undecayed", "formula", "decay order", "The correction reads the undecayed state"),
    ("delta", "decay last", "formula", "decay order", "The decay comes after the update"),
    ("output", "early", "formula", "output order", "The output is read before the token's update"),
    ("output", "stale", "formula", "output order", "The output is read from the previous state"),
    ("swapped", "q k", "formula", "q and k swapped", "q and k have changed places"),
    ("swapped", "g beta", "formula", "g and beta swapped", "g and beta have changed places"),
    ("initial", "zero", "flag", "initial state ignored", "initial_state has no effect", _NO_STATE),
    ("final", "initial", "carry", "stale state", "The final state is the initial one"),
    ("final", "last", "carry", "stale state", "The final state lacks the last token"),
    (
        "packing",
        "shared",
        "carry",
        "packing",
        "Each packed sequence goes on from the one before it",
    ),
    ("scale keyword", "ignored", "flag", "scale ignored", "scale= has no effect"),
    *(
        ("carry", n, "carry", "across chunks", f"The state is dropped after every {n} tokens")
        for n in (16, 32, 64, 128)
    ),
)
_CHANNEL_SLIPS = (
    ("channels", "first", "indexing", "channel gates", "Every channel takes the first one's gate"),
    ("channels", "mean", "formula", "channel gates", "Every channel takes the mean of the gates"),
    ("decayed", "values", "indexing", "channel gates", "The gates decay the state along V, not K"),
)
_TOKEN_BY_TOKEN = (
    "decayed",
    "delta",
    "output",
    "final",
    "packing",
    "carry",
    "state limit",
    "stage",
)


def alternatives(outcome: Outcome) -> Iterator[Alternative | Fit]:
    inputs = outcome.trial.inputs
    raw = "a" in inputs
    yield from (x for x in starmap(Alternative, _SLIPS) if not (raw and x.entry == "gate"))
    yield from raw_gates.alternatives() if raw else ()
    yield from token_states.ALTERNATIVES if token_states.KEYWORD in inputs else ()
    if has_channel_gates(inputs):
        yield from (Alternative(*slip) for slip in _CHANNEL_SLIPS)
    else:
        yield from stage_slips.alternatives()
    yield factor_fit("scale_factor", "scale", "The scale on q is")
    yield Fit(_fixed_scale, (inputs["k"].shape[-1] ** -0.5,))
    yield factor_fit("gate_factor", "gate factor", "g is")
    yield factor_fit("beta_factor", "beta factor", "beta is")
    for form in EPSILON_FORMS if inputs.get(FLAG) else ():
        yield Fit(partial(_epsilon, form), [10.0**power for power in (-24, -12, -8, -6, -5, -3)])
    if (state := outcome.results.get("final_state")) is not None:
        largest = float(np.abs(state.astype(np.float64)).max(initial=0))
        yield from [Fit(_state_limit, (largest,))] if 0 < largest < np.inf else ()


def _fixed_scale(scale: float) -> Alternative:
    text = f"q is scaled by {scale:.7g} at every head size"
    return Alternative("scale", scale, "convention", "scale", text)


def _epsilon(form: str, size: float) -> Alternative:
    number = np.format_float_scientific(size, trim="-", exp_digits=1)
    text = f"The l2norm is {EPSILON_FORMS[form][0].format(number)}"
    return Alternative("epsilon", f"{form} {number}", "formula", "epsilon", text)


def _state_limit(limit: float) -> Alternative:
    text = f"The state is clamped to +-{limit:.5g}"
    return Alternative("state limit", limit, "formula", "state clamped", text)


def _as_read(inputs: Arrays, reading: Reading) -> Arrays:
    """The inputs after the slips that come before the rule itself."""
    inputs = with_gates(inputs, reading)
    inputs = inputs | {n: inputs[n].astype(np.float64) for n in PER_TOKEN if inputs[n] is not None}
    if swapped := reading.get("swapped"):
        first, second = str(swapped).split()
        if np.shape(inputs[first]) == np.shape(inputs[second]):
            inputs |= {first: inputs[second], second: inputs[first]}
    if "channels" in reading:
        g = inputs["g"]
        inputs["g"] = g[..., 0] if reading["channels"] == "first" else g.mean(-1)
    if reading.get("scale keyword"):
        inputs["scale"] = None
    if inputs.get(FLAG) and ("normalised" in reading or "norm" in reading):
        for name in str(reading.get("normalised", "qk")):
            inputs[name] = _misnormalised(inputs[name], reading)
        inputs[FLAG] = False
    return inputs


def _misnormalised(x: Array, reading: Reading) -> Array:
    slip = reading.get("norm")
    if slip == "rms":
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)
    if slip == "square":
        return x / ((x * x).sum(-1, keepdims=True) + 1e-6)
    if slip:
        return x / np.sqrt((x * x).sum((2, 3) if slip == "heads" else 1, keepdims=True) + 1e-6)
    return normalised(x, reading)


def model(inputs: Arrays, reading: Reading) -> Arrays:
    """The rule with each slip of the reading in its place."""
    inputs = _as_read(inputs, reading)
    case = in_standard_form(inputs, reading)
    rows, tokens, heads, value_size = case["v"].shape
    offsets = [0, tokens] if case["cu_seqlens"] is None else case["cu_seqlens"].tolist()
    shape = (rows * (len(offsets) - 1), heads, case["k"].shape[3], value_size)
    if case["initial_state"] is None or reading.get("initial"):
        case["initial_state"] = np.zeros(shape)
    if case["initial_state"].shape != shape or ("decayed" in reading and shape[2] != shape[3]):
        return {}
    case["initial_state"] = case["initial_state"].astype(np.float64)
    # A multiplier may be negative, and then has no log.
    signed = reading["gate"] == "multiplier" and np.isnan(case["g"]).any()
    if signed and token_states.KEYWORD in inputs:
        return {}
    if signed or any(reading.get(entry) for entry in _TOKEN_BY_TOKEN):
        decay = inputs["g"] if signed else np.exp(case["g"])
        out, state = _by_sequence(case, decay, offsets, reading)
    else:
        out, state = oracle.gated_delta_rule(**case, output_final_state=True, progress=False)
    return in_kernel_form(inputs, reading, out, state)


def _by_sequence(
    case: Arrays, decay: Array, offsets: list[int], reading: Reading
) -> tuple[Array, Array]:
    q, k, v = case["q"], case["k"], case["v"]
    if case[FLAG]:
        q, k = normalised(q, reading), normalised(k, reading)
    q = q * (case["scale"] or k.shape[3] ** -0.5)
    q, k = (x.repeat(v.shape[2] // x.shape[2], axis=2) for x in (q, k))
    out = np.empty(v.shape)
    states: list[Array] = []
    stage = reading.get("stage")
    for n, state in enumerate(np.split(case["initial_state"], len(offsets) - 1)):
        if reading.get("packing") and states:
            state = states[-1]
        span = np.s_[:, offsets[n] : offsets[n + 1]]
        if isinstance(stage, stage_slips.Slip):
            arrays = (x[span] for x in (q, k, v, case["g"], case["beta"], out))
            states.append(stage_slips.sequence(stage, state, *arrays))
        else:
            arrays = (x[span] for x in (q, k, v, decay, case["beta"], out))
            states.append(_sequence(reading, state, *arrays))
    is_stale = reading.get("final") == "initial"
    return out, case["initial_state"] if is_stale else np.concatenate(states)


def _sequence(
    reading: Reading,
    state: Array,
    q: Array,
    k: Array,
    v: Array,
    decay: Array,
    beta: Array,
    out: Array,
) -> Array:
    """Fills `out`, and returns the final state."""
    slip, before = str(reading.get("delta")), state
    for t in range(v.shape[1]):
        if t and "carry" in reading and t % number_in(reading, "carry") == 0:
            state = np.zeros_like(state)
        before = state
        a = decay[:, t].reshape(*v[:, t].shape[:2], -1, 1)
        a = a.swapaxes(2, 3) if "decayed" in reading else a
        b, key = beta[:, t, :, None, None], k[:, t, :, None]
        decayed = before if slip == "decay last" else a * before
        held = 0 if slip == "none" else key @ (before if slip == "undecayed" else decayed)
        on_held = {"added": -b, "unscaled": 1}.get(slip, b)
        delta = (1 if slip == "raw v" else b) * v[:, t, :, None] - on_held * held
        state = decayed + key.swapaxes(2, 3) * delta
        if slip == "decay last":
            state *= a
        if "state limit" in reading:
            limit = number_in(reading, "state limit")
            state = np.clip(state, -limit, limit)
        read = {"early": decayed, "stale": before}.get(str(reading.get("output")), state)
        out[:, t] = (q[:, t, :, None] @ read)[:, :, 0]
    return before if reading.get("final") == "last" else state
