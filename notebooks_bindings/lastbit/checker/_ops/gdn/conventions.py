"""The conventions that a gated-delta-rule kernel can declare, and conversion to and from HF's."""

import math
from collections.abc import Callable, Hashable, Mapping

import numpy as np

from lastbit._base.arrays import Array
from lastbit.checker._ops.pools import ANY_SLOT, is_padding
from lastbit.checker._readings import POSITIVE, Open, Reading, is_positive, number_in
from lastbit.checker._trial import UPSTREAM, Arrays

from . import raw_gates, token_states

FLAG = "use_qk_l2norm_in_kernel"
PER_TOKEN = ("q", "k", "v", "g", "beta")
RAW = ("a", "b", "A_log", "dt_bias")
"""The inputs that stand in for g and beta where the kernel makes the gates itself."""
NAMED_SCALES = ("K^-0.5", "V^-0.5", "1/K")

# The formula, and the divisor for a vector's squared norm, its size and the epsilon.
EPSILON_FORMS: Mapping[str, tuple[str, Callable[[Array, int, float], Array]]] = {
    "root": ("x / sqrt(|x|^2 + {})", lambda square, _, e: np.sqrt(square + e)),
    "floor": ("x / max(|x|, {})", lambda square, _, e: np.maximum(np.sqrt(square), e)),
    "sum": ("x / (|x| + {})", lambda square, _, e: np.sqrt(square) + e),
    "mean": (
        "x / sqrt(|x|^2 + K * {}), as from an RMS norm, which adds its epsilon to the mean",
        lambda square, size, e: np.sqrt(square + size * e),
    ),
    "square-floor": ("x / sqrt(max(|x|^2, {}))", lambda square, _, e: np.sqrt(square.clip(e))),
}


def _is_epsilon(value: object) -> bool:
    form, _, size = str(value).partition(" ")
    try:
        return form in EPSILON_FORMS and 0 <= float(size) < 1
    except ValueError:
        return False


STANDARD: Reading = {
    "scale": "K^-0.5",
    "gate": "log",
    "state_layout": "kv",
    "head_mapping": "grouped",
    "epsilon": "root 1e-6",
    "l2norm": "flag",
    "padding_slot": -1,
    "state_dtype": "float32",
    "scale_factor": 1,
    "gate_factor": 1,
    "beta_factor": 1,
}
CONVENTIONS: Mapping[str, tuple[Hashable, ...] | Open] = {
    "scale": Open(
        f"a positive number or one of {', '.join(NAMED_SCALES)}",
        lambda value: is_positive(value) or value in NAMED_SCALES,
    ),
    "gate": ("log", "multiplier", "log2", "negated", "raw"),
    "state_layout": ("kv", "vk"),
    "head_mapping": ("grouped", "tiled"),
    "epsilon": Open(
        f"one of {', '.join(EPSILON_FORMS)} and a size, as in 'root 1e-5'", _is_epsilon
    ),
    "l2norm": ("flag", "always"),
    "padding_slot": ANY_SLOT,
    "state_dtype": ("float32", "bfloat16", "float16"),
    "scale_factor": POSITIVE,
    "gate_factor": POSITIVE,
    "beta_factor": POSITIVE,
}

# From the kernel's gate to the log of the decay. The last two are slips, and cannot be declared.
_LOG_GATES: Mapping[object, Callable[[Array], Array]] = {
    "log": lambda g: g,
    "raw": lambda g: g,
    "multiplier": np.log,
    "log2": lambda g: g * math.log(2),
    "negated": lambda g: -g,
    "sigmoid": lambda g: -np.logaddexp(0, -g),
    "linear": np.log1p,
}


def without_padding(inputs: Arrays, reading: Reading, out: Array) -> Array:
    """With zeros for the padding sequences, whose output a kernel is free to choose."""
    padding, offsets = is_padding(inputs, reading), inputs.get("cu_seqlens")
    tokens = padding[:, None] if offsets is None else padding.repeat(np.diff(offsets))[None]
    return np.where(tokens[..., None, None], out.dtype.type(0), out)


def turned(state: Array, reading: Reading) -> Array:
    """A state from HF's layout to the kernel's, or back."""
    if reading["state_layout"] == "vk" and getattr(state, "ndim", None) == 4:
        return np.ascontiguousarray(state.swapaxes(2, 3))
    return state


def in_declared_form(case: Arrays, reading: Reading) -> Arrays:
    """A case in HF's conventions, as a kernel with these conventions wants it."""
    case = dict(case)
    if reading["gate"] == "raw":
        g, beta = (case.pop(name).astype(np.float64) for name in ("g", "beta"))
        g, beta = g / reading["gate_factor"], beta / reading["beta_factor"]
        case |= raw_gates.inputs_for(g, beta, case["v"].dtype)
    elif case["g"] is not None and (reading["gate"], reading["gate_factor"]) != ("log", 1):
        g = case["g"].astype(np.float32) / np.float32(number_in(reading, "gate_factor"))
        factor = {"log2": math.log2(math.e), "negated": -1}.get(str(reading["gate"]), 1)
        is_multiplier = reading["gate"] == "multiplier"
        case["g"] = np.exp(np.maximum(g, -80)) if is_multiplier else g * np.float32(factor)
    if reading["beta_factor"] != 1 and "beta" in case:
        beta = case["beta"]
        case["beta"] = (beta.astype(np.float32) / reading["beta_factor"]).astype(beta.dtype)
    for name in case.keys() & {"initial_state", UPSTREAM + "final_state"}:
        case[name] = turned(case[name], reading)
    return case


def normalised(x: Array, reading: Reading) -> Array:
    form, epsilon = str(reading["epsilon"]).split()
    x = x.astype(np.float64)
    return x / EPSILON_FORMS[form][1]((x * x).sum(-1, keepdims=True), x.shape[-1], float(epsilon))


def scale_of(inputs: Arrays, reading: Reading) -> float:
    keys, values = inputs["k"].shape[-1], inputs["v"].shape[-1]
    if inputs.get("scale") is not None:
        return float(inputs["scale"])
    named = dict(zip(NAMED_SCALES, (keys**-0.5, values**-0.5, 1 / keys), strict=True))
    scale = named.get(str(reading["scale"])) or number_in(reading, "scale")
    return float(scale * number_in(reading, "scale_factor"))


def has_channel_gates(inputs: Arrays) -> bool:
    return getattr(inputs.get("a", inputs.get("g")), "ndim", 0) == 4


def with_gates(inputs: Arrays, reading: Reading) -> Arrays:
    """The inputs with g and beta, in FP64 if they have to be made from raw ones."""
    return inputs if "beta" in inputs else inputs | raw_gates.gates(inputs, reading)


def in_standard_form(inputs: Arrays, reading: Reading) -> Arrays:
    """The oracle's keywords for a case under the reading's conventions. What changes is FP64."""
    inputs = with_gates(inputs, reading)
    case: Arrays = {name: inputs.get(name) for name in (*PER_TOKEN, "initial_state", "cu_seqlens")}
    l2norm = bool(inputs.get(FLAG)) or reading["l2norm"] == "always"
    if reading["head_mapping"] == "tiled":
        group = case["v"].shape[2] // case["k"].shape[2]
        case |= {name: np.tile(case[name], (1, 1, group, 1)) for name in "qk"}
    if l2norm and reading["epsilon"] != STANDARD["epsilon"]:
        case |= {name: normalised(case[name], reading) for name in "qk"}
        l2norm = False
    if case["g"] is None:
        case["g"] = np.zeros(case["beta"].shape, np.float32)
    elif (reading["gate"], reading["gate_factor"]) != ("log", 1):
        log_gate = _LOG_GATES[reading["gate"]](case["g"].astype(np.float64))
        case["g"] = log_gate * reading["gate_factor"]
    if reading["beta_factor"] != 1:
        case["beta"] = case["beta"].astype(np.float64) * reading["beta_factor"]
    if token_states.KEYWORD in inputs:
        case = token_states.as_batch(case, inputs, reading)
    elif inputs.get("state_indices") is not None:
        slots = np.where(is_padding(inputs, reading), 0, inputs["state_indices"])
        case["initial_state"] = case["initial_state"][slots]
    if getattr(case["initial_state"], "itemsize", None) == 2:
        case["initial_state"] = case["initial_state"].astype(np.float32)
    case["initial_state"] = turned(case["initial_state"], reading)
    scale = scale_of(inputs, reading)
    return case | {FLAG: l2norm, "scale": None if scale == case["k"].shape[-1] ** -0.5 else scale}


def in_kernel_form(inputs: Arrays, reading: Reading, out: Array, state: Array) -> Arrays:
    """The results of `in_standard_form`'s case, as the kernel should give them."""
    state = turned(state, reading)
    if token_states.KEYWORD in inputs:
        out, state = token_states.from_batch(inputs, reading, out, state)
    elif inputs.get("state_indices") is not None:
        used = ~is_padding(inputs, reading)
        pool = inputs["initial_state"].astype(state.dtype)
        pool[inputs["state_indices"][used]] = state[used]
        state = pool
    if inputs.get("state_indices") is not None:
        out = without_padding(inputs, reading, out)
    return {"out": out} | ({"final_state": state} if inputs.get("output_final_state", True) else {})
