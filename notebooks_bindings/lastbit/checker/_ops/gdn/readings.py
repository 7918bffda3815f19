"""The ways to read the gated delta rule: HF's, other conventions, and known slips."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from lastbit._base.arrays import Array
from lastbit.checker._op import Alternative
from lastbit.checker._trial import Arrays, Outcome, Reading

from . import stage_slips

STANDARD: Reading = {
    "scale": "K^-0.5",
    "gate": "log",
    "state_layout": "kv",
    "head_mapping": "grouped",
    "epsilon": "root 1e-6",
    "l2norm": None,
    "beta": None,
    "gate_floor": None,
    "state_limit": None,
    "delta": None,
    "output": None,
    "initial_state": None,
    "final_state": None,
    "carry": None,
    "stage": None,
    "packing": None,
    "scale_keyword": None,
}

_EPSILON_FORMS: Mapping[str, tuple[str, Callable[[Array, float], Array]]] = {
    "root": ("x / sqrt(|x|^2 + {})", lambda square, e: np.sqrt(square + e)),
    "floor": ("x / max(|x|, {})", lambda square, e: np.maximum(np.sqrt(square), e)),
    "sum": ("x / (|x| + {})", lambda square, e: np.sqrt(square) + e),
    "square-floor": ("x / sqrt(max(|x|^2, {}))", lambda square, e: np.sqrt(np.maximum(square, e))),
}
_EPSILON_SIZES = ("1e-6", "1e-12", "1e-8", "1e-5")
EPSILONS = (
    *(f"{form} {size}" for form in _EPSILON_FORMS for size in _EPSILON_SIZES),
    *("root 1e-7", "root 1e-4", "root 1e-3", "root 0"),
)

CONVENTIONS: Mapping[str, tuple[Any, ...]] = {
    "scale": (),
    "gate": ("log", "multiplier", "log2", "negated"),
    "state_layout": ("kv", "vk"),
    "head_mapping": ("grouped", "tiled"),
    "epsilon": EPSILONS,
}

# entry, value, kind, name, text
_SLIPS = (
    ("gate", "log", "convention", "gate space", "g is taken as the log of the decay"),
    ("gate", "multiplier", "convention", "gate space", "g is taken as the decay, not as its log"),
    ("gate", "log2", "convention", "gate space", "The decay is 2^g"),
    ("gate", "negated", "convention", "gate space", "The decay is exp(-g)"),
    ("gate", "ignored", "formula", "gate ignored", "g has no effect"),
    ("gate", "sigmoid", "formula", "gate form", "The decay is sigmoid(g)"),
    ("gate", "twice", "formula", "gate form", "The decay is applied twice"),
    ("gate", "linear", "formula", "gate form", "The decay is 1 + g"),
    ("gate", "late", "formula", "gate shifted", "Each token takes the gate of the one before it"),
    ("gate", "one head", "indexing", "heads", "Every head takes the first head's gate"),
    ("state_layout", "vk", "convention", "state transposed", "The state is [V, K], not [K, V]"),
    ("state_layout", "kv", "convention", "state transposed", "The state is [K, V], not [V, K]"),
    ("head_mapping", "tiled", "convention", "head mapping", "Value head h uses key head h % Hk"),
    ("head_mapping", "grouped", "convention", "head mapping", "Value heads are grouped, not tiled"),
    ("l2norm", "", "formula", "l2norm ignored", "use_qk_l2norm_in_kernel=True has no effect"),
    ("l2norm", "always", "flag", "l2norm forced", "q and k are normalised when the flag is off"),
    ("l2norm", "k", "formula", "l2norm in part", "Only k is normalised, and not q"),
    ("l2norm", "q", "formula", "l2norm in part", "Only q is normalised, and not k"),
    (
        "l2norm",
        "mean",
        "formula",
        "l2norm form",
        "q and k are divided by their RMS, not their norm",
    ),
    ("beta", "ignored", "formula", "beta ignored", "beta is taken as 1"),
    ("beta", "sigmoid", "formula", "beta form", "beta goes through a sigmoid"),
    ("beta", "squared", "formula", "beta form", "beta is applied twice"),
    ("beta", "doubled", "formula", "beta form", "beta is doubled"),
    ("beta", "clamped", "formula", "beta clamped", "beta is clamped to 1"),
    ("delta", "none", "formula", "no delta correction", "What the state holds is not taken from v"),
    ("delta", "added", "formula", "delta sign", "What the state holds is added to v"),
    ("delta", "unscaled", "formula", "beta form", "beta scales v, but not what the state holds"),
    ("delta", "raw v", "formula", "beta form", "beta scales what the state holds, but not v"),
    ("delta", "undecayed", "formula", "decay order", "The correction reads the undecayed state"),
    ("delta", "decay last", "formula", "decay order", "The decay comes after the update"),
    ("output", "early", "formula", "output order", "The output is read before the token's update"),
    ("output", "stale", "formula", "output order", "The output is read from the previous state"),
    ("output", "k", "formula", "q and k swapped", "q and k have changed places"),
    ("initial_state", "ignored", "flag", "initial state ignored", "initial_state has no effect"),
    ("initial_state", "T", "convention", "state transposed", "The initial state is read as [V, K]"),
    ("final_state", "T", "convention", "state transposed", "The final state comes as [V, K]"),
    ("final_state", "initial", "carry", "stale state", "The final state is the initial one"),
    ("final_state", "last", "carry", "stale state", "The final state lacks the last token"),
    ("packing", "shared", "carry", "packing", "Packed sequences share one state"),
    ("scale_keyword", "ignored", "flag", "scale ignored", "scale= has no effect"),
    *(
        ("carry", n, "carry", "across chunks", f"The state is dropped after every {n} tokens")
        for n in (16, 32, 64, 128)
    ),
)


def alternatives(outcomes: Mapping[str, Outcome]) -> Iterator[Alternative]:
    def first_entry(name: str, output: str, *at: int) -> float:
        """0 unless the probe gave a finite number there."""
        x = outcomes[name].results.get(output) if name in outcomes else None
        usable = x is not None and x.ndim == 4 and all(np.less(at, x.shape))
        return float(x[at]) if x is not None and usable and np.isfinite(x[at]) else 0.0

    yield from (Alternative(*slip) for slip in _SLIPS)
    for epsilon in EPSILONS:
        form, size = epsilon.split()
        text = f"The l2norm is {_EPSILON_FORMS[form][0].format(size)}"
        yield Alternative("epsilon", epsilon, "formula", "epsilon", text)
    scales: dict[Any, str] = {1: "q is not scaled: a caller must fold the scale into it"}
    scales |= {name: f"q is scaled by {name}" for name in ("K^-0.5", "V^-0.5", "1/K")}
    if scale := float(f"{first_entry('write', 'out', 0, 1, 0, 0):.3g}"):
        scales.setdefault(scale, f"q is scaled by {scale}")
    yield from (Alternative("scale", s, "convention", "scale", text) for s, text in scales.items())
    if 0 < (decay := first_entry("gate-30", "final_state", 0, 0, 0, 0)) < 0.9:
        floor = math.log(decay)
        yield Alternative("gate_floor", floor, "formula", "gate clamped", f"g stops at {floor:.3g}")
    if (limit := first_entry("large-2", "final_state", 0, 0, 0, 0)) > 1:
        text = f"The state is clamped to +-{limit:.5g}"
        yield Alternative("state_limit", limit, "formula", "state clamped", text)


def gate_for_kernel(g: Array, gate: str) -> Array:
    """The log gate in a declared gate space."""
    if gate == "multiplier":
        return np.exp(np.maximum(g, -80))
    return g * np.float32({"log": 1, "log2": math.log2(math.e), "negated": -1}[gate])


def _log_gate(g: Array, gate: str) -> Array:
    forms: dict[str, Callable[[], Array]] = {
        "multiplier": lambda: np.log(g),
        "log2": lambda: g * math.log(2),
        "negated": lambda: -g,
        "ignored": lambda: 0 * g,
        "sigmoid": lambda: -np.logaddexp(0, -g),
        "twice": lambda: 2 * g,
        "linear": lambda: np.log1p(g),
        "late": lambda: np.concatenate([0 * g[:, :1], g[:, :-1]], axis=1),
        "one head": lambda: np.broadcast_to(g[..., :1], g.shape),
    }
    return forms[gate]()


def _normalised(x: Array, epsilon: str) -> Array:
    form, size = epsilon.split()
    x = x.astype(np.float64)
    return x / _EPSILON_FORMS[form][1]((x * x).sum(-1, keepdims=True), float(size))


def _scale(inputs: Arrays, reading: Reading) -> float:
    keys, values = inputs["k"].shape[-1], inputs["v"].shape[-1]
    named = {"K^-0.5": keys**-0.5, "V^-0.5": values**-0.5, "1/K": 1 / keys}
    given = None if reading["scale_keyword"] else inputs.get("scale")
    scale: Any = named.get(reading["scale"], reading["scale"]) if given is None else given
    return float(scale)


def in_standard_form(inputs: Arrays, reading: Reading) -> Arrays:
    """The oracle's keywords for a case under the reading's conventions. What changes is FP64."""
    case: Arrays = {
        name: inputs.get(name) for name in ("q", "k", "v", "g", "beta", "initial_state")
    }
    l2norm = bool(inputs.get("use_qk_l2norm_in_kernel"))
    if reading["head_mapping"] == "tiled":
        group = case["v"].shape[2] // case["k"].shape[2]
        case |= {name: np.tile(case[name], (1, 1, group, 1)) for name in "qk"}
    if l2norm and reading["epsilon"] != STANDARD["epsilon"] and reading["l2norm"] is None:
        case |= {name: _normalised(case[name], reading["epsilon"]) for name in "qk"}
        l2norm = False
    if reading["gate"] != "log":
        case["g"] = _log_gate(case["g"].astype(np.float64), reading["gate"])
    if inputs.get("state_indices") is not None:
        case["initial_state"] = case["initial_state"][inputs["state_indices"]]
    if reading["state_layout"] == "vk" and case["initial_state"] is not None:
        case["initial_state"] = np.ascontiguousarray(case["initial_state"].swapaxes(2, 3))
    scale = _scale(inputs, reading)
    extra = {"use_qk_l2norm_in_kernel": l2norm, "cu_seqlens": inputs.get("cu_seqlens")}
    return case | extra | {"scale": None if scale == case["k"].shape[-1] ** -0.5 else scale}


def in_kernel_form(inputs: Arrays, reading: Reading, out: Array, state: Array) -> Arrays:
    """The results of `in_standard_form`'s case, as the kernel should give them."""
    if reading["state_layout"] == "vk":
        state = state.swapaxes(2, 3)
    if (slots := inputs.get("state_indices")) is not None:
        out = np.where((slots >= 0)[:, None, None, None], out, 0).astype(out.dtype)
        pool = inputs["initial_state"].astype(state.dtype)
        pool[slots[slots >= 0]] = state[slots >= 0]
        state = pool
    return {"out": out} | ({"final_state": state} if inputs.get("output_final_state", True) else {})


def model(inputs: Arrays, reading: Reading) -> Arrays:
    """The rule, token by token, with each slip of the reading in its place."""
    case = in_standard_form(inputs, reading)
    q, k, v, g, beta = (case[name].astype(np.float64) for name in ("q", "k", "v", "g", "beta"))
    slip, asked = reading["l2norm"], case["use_qk_l2norm_in_kernel"]
    which = "qk" if slip in (None, "always", "mean") else slip
    if asked or slip == "always":
        gain = k.shape[-1] ** 0.5 if slip == "mean" else 1
        q = gain * _normalised(q, reading["epsilon"]) if "q" in which else q
        k = gain * _normalised(k, reading["epsilon"]) if "k" in which else k
    if reading["output"] == "k":
        q, k = k, q
    q, k = (x.repeat(v.shape[2] // x.shape[2], axis=2) for x in (q * _scale(inputs, reading), k))
    beta = {
        None: beta,
        "ignored": np.ones_like(beta),
        "sigmoid": 1 / (1 + np.exp(-beta)),
        "squared": beta * beta,
        "doubled": 2 * beta,
        "clamped": np.minimum(beta, 1),
    }[reading["beta"]]
    g = np.maximum(g, reading["gate_floor"] or -np.inf)
    gate = g if reading["stage"] else np.exp(g)
    if reading["gate"] == "multiplier" and not (reading["stage"] or reading["gate_floor"]):
        gate = inputs["g"].astype(np.float64)  # which may be negative, and have no log

    offsets = [0, v.shape[1]] if case["cu_seqlens"] is None else case["cu_seqlens"].tolist()
    shape = (len(v) * (len(offsets) - 1), v.shape[2], k.shape[3], v.shape[3])
    initial = None if reading["initial_state"] == "ignored" else case["initial_state"]
    if initial is not None and reading["initial_state"] == "T":
        initial = initial.swapaxes(2, 3)
    if initial is not None and initial.shape != shape:
        return {}
    initial = np.zeros(shape) if initial is None else initial.astype(np.float64)
    out = np.empty(v.shape)
    states: list[Array] = []
    for n, state in enumerate(np.split(initial, len(offsets) - 1)):
        if reading["packing"] == "shared" and states:
            state = states[-1]
        span = np.s_[:, offsets[n] : offsets[n + 1]]
        arrays = (x[span] for x in (q, k, v, gate, beta, out))
        if reading["stage"]:
            states.append(stage_slips.sequence(*reading["stage"], state, *arrays))
        else:
            states.append(_sequence(reading, state, *arrays))
    final = initial if reading["final_state"] == "initial" else np.concatenate(states)
    return in_kernel_form(
        inputs, reading, out, final.swapaxes(2, 3) if reading["final_state"] == "T" else final
    )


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
    slip, before = reading["delta"], state
    for t in range(v.shape[1]):
        if reading["carry"] and t and t % reading["carry"] == 0:
            state = np.zeros_like(state)
        before = state
        a, b, key = decay[:, t, :, None, None], beta[:, t, :, None, None], k[:, t, :, None]
        decayed = before if slip == "decay last" else a * before
        held = 0 if slip == "none" else key @ (before if slip == "undecayed" else decayed)
        on_held = {"added": -b, "unscaled": 1}.get(slip, b)
        delta = (1 if slip == "raw v" else b) * v[:, t, :, None] - on_held * held
        state = decayed + key.swapaxes(2, 3) * delta
        if slip == "decay last":
            state *= a
        if limit := reading["state_limit"]:
            state = np.clip(state, -limit, limit)
        read = {"early": decayed, "stale": before}.get(reading["output"], state)
        out[:, t] = (q[:, t, :, None] @ read)[:, :, 0]
    return before if reading["final_state"] == "last" else state
