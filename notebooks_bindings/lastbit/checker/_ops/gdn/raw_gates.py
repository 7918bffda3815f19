"""The gates in FP64 under any reading of their formula, its inverse, and its gradients."""

from collections.abc import Iterator

import numpy as np

from lastbit._base.arrays import Array, DTypeLike
from lastbit.checker._ops.activations import sigmoid, slope
from lastbit.checker._ops.simple import widened
from lastbit.checker._ops.terms import stacked
from lastbit.checker._readings import Alternative, Fit, Reading, number_in
from lastbit.checker._suite.factors import Blame, Choice, Level
from lastbit.checker._trial import UPSTREAM, Arrays

VANISHING = -120.0
"""Softplus and sigmoid of this are 0 in FP32."""

_NARROW = ("narrow arithmetic", "narrow gate")
# entry, value, kind, name, text
_SLIPS = (
    ("A", "itself", "formula", "A_log form", "A_log is taken for A itself, with no exp"),
    ("A", "negated", "formula", "A_log form", "A_log is taken for -A, with no exp"),
    ("dt_bias", "outside", "formula", "dt_bias order", "dt_bias is added after softplus"),
    ("softplus", "relu", "formula", "softplus form", "relu stands in for softplus"),
    ("softplus", "sigmoid", "formula", "softplus form", "A sigmoid stands in for softplus"),
    ("softplus", "exp", "formula", "softplus form", "exp stands in for softplus"),
    ("softplus", "none", "formula", "softplus form", "There is no softplus"),
    ("beta", "raw", "formula", "no sigmoid", "beta is b itself, with no sigmoid"),
    ("inputs", "swapped", "formula", "a and b swapped", "a and b have changed places"),
    ("parameters", "swapped", "formula", "parameters swapped", "dt_bias is taken for A_log"),
    ("softplus", "silu", "formula", "softplus form", "SiLU stands in for softplus"),
    ("narrow", "sum", *_NARROW, "a + dt_bias is rounded to a's dtype"),
    ("narrow", "exp", *_NARROW, "exp(A_log) is rounded to A_log's dtype"),
)


def alternatives() -> Iterator[Alternative | Fit]:
    def threshold(x: float) -> Alternative:
        text = f"softplus(x) is taken to be x from {x:.4g} on"
        return Alternative("threshold", x, "formula", "softplus threshold", text)

    yield from (Alternative(*slip) for slip in _SLIPS)
    yield from map(threshold, (1, 2, 3, 4, 5, 6, 8, 10))


def parameters(raw: bool = True) -> Choice:
    """The factor for the dtype of A_log and dt_bias, which models keep in FP32 or in their own."""
    text, blame = "with A_log and dt_bias in FP32", Blame("interface", "float32 parameters")
    levels = (Level("same"), Level("float32", text, blame, ("float32_parameters",)))
    return Choice("parameters", levels[: 1 + raw])


def in_float32(inputs: Arrays) -> Arrays:
    """The parameters, moved off the values that 16 bits can hold."""
    return {n: inputs[n].astype(np.float32) * np.float32(1.0015) for n in ("A_log", "dt_bias")}


def inputs_for(g: Array, beta: Array, dtype: DTypeLike) -> Arrays:
    """Raw inputs of this dtype whose gates are near these. The parameters differ between heads."""
    log = np.cos(np.arange(g.shape[2])).astype(dtype)
    bias = (np.sin(np.arange(np.prod(g.shape[2:]))) - 2).astype(dtype)
    step = -g / np.exp(widened(log)).reshape(-1, *(1,) * (g.ndim - 3))
    with np.errstate(divide="ignore"):
        a = step + np.log(-np.expm1(-step)) - widened(bias).reshape(g.shape[2:])
        b = np.log(beta) - np.log1p(-beta)
    a, b = np.maximum(a, VANISHING), b.clip(VANISHING, -VANISHING)
    return {"a": a.astype(dtype), "b": b.astype(dtype), "A_log": log, "dt_bias": bias}


def gates(inputs: Arrays, reading: Reading) -> Arrays:
    a, b, log, bias = (widened(inputs[name]) for name in ("a", "b", "A_log", "dt_bias"))
    if a.ndim > b.ndim:  # a gate for each channel
        log, bias = log[:, None], bias.reshape(len(log), -1)
    elif "inputs" in reading:
        a, b = b, a
    if "parameters" in reading and log.shape == bias.shape:
        log, bias = bias, log
    x = a if "dt_bias" in reading else a + bias
    rate = {"itself": log, "negated": -log}.get(str(reading.get("A")), np.exp(log))
    if reading.get("narrow") == "sum":
        x = widened((a + widened(bias.astype(inputs["a"].dtype))).astype(inputs["a"].dtype))
    elif reading.get("narrow") == "exp":
        rate = widened(rate.astype(inputs["A_log"].dtype))
    forms = {"relu": np.maximum(x, 0), "sigmoid": sigmoid(x), "exp": np.exp(x), "none": x}
    forms["silu"] = x * sigmoid(x)
    step = forms.get(str(reading.get("softplus")), np.logaddexp(0, x))
    if "threshold" in reading:
        step = np.where(x > number_in(reading, "threshold"), x, step)
    if "dt_bias" in reading:
        step = step + bias
    if reading.get("lower_bound"):
        rate, step = -number_in(reading, "lower_bound"), sigmoid(rate * x)
    return {"g": -rate * step, "beta": b if "beta" in reading else sigmoid(b)}


def gradient_terms(inputs: Arrays, reading: Reading) -> Arrays:
    """Under the declared conventions, from the upstream gradients of g and beta."""
    a, b, log, bias = (widened(inputs[name]) for name in ("a", "b", "A_log", "dt_bias"))
    of_g, of_beta = (widened(inputs[UPSTREAM + name]) for name in ("g", "beta"))
    shape = (*b.shape, -1)  # with an axis for the channels, if only of one
    x = a.reshape(shape) + bias.reshape(len(log), -1)
    rate, of_g = np.exp(log)[:, None], of_g.reshape(shape)
    if bound := number_in(reading, "lower_bound"):
        of_x = of_g * bound * rate * slope("sigmoid", rate * x)
        of_log = of_x * x
    else:
        of_x, of_log = -of_g * rate * sigmoid(x), -of_g * rate * np.logaddexp(0, x)
    return {
        "a": stacked(a, of_x),
        "b": of_beta * number_in(reading, "beta_factor") * slope("sigmoid", b),
        "A_log": stacked(log, of_log.swapaxes(-1, -2)),
        "dt_bias": stacked(bias, of_x),
    }
