"""The activations of the convolution and of the norm's gate, and those that stand in for them."""

from collections.abc import Iterator

import numpy as np

from lastbit._base.arrays import Array
from lastbit.checker._readings import Alternative, Fit

_TEXTS = {"silu": "SiLU", "sigmoid": "a sigmoid", "relu": "ReLU", "gelu": "GELU", "none": "nothing"}


def sigmoid(x: Array) -> Array:
    return 1 / (1 + np.exp(-np.maximum(x, -700)))


def activated(activation: object, x: Array) -> Array:
    """A number stands for x sigmoid(number x)."""
    if isinstance(activation, float):
        return x * sigmoid(activation * x)
    if activation == "gelu":
        return x * sigmoid(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3))
    if activation in ("silu", "sigmoid"):
        return sigmoid(x) * (x if activation == "silu" else 1)
    return np.maximum(x, 0) if activation == "relu" else x


def slope(activation: object, x: Array) -> Array:
    """The terms of a declarable activation's derivative. Autograd finds a sigmoid's from its
    result."""
    y = sigmoid(x)
    if activation == "silu":
        return np.stack([y, x * y * sigmoid(-x)])
    return np.stack([y, -y * y]) if activation == "sigmoid" else np.ones((1, *x.shape))


def alternatives(subject: str, declarable: tuple[str, ...]) -> Iterator[Alternative | Fit]:
    def alternative(value: str | float, text: str) -> Alternative:
        kind = "convention" if value in declarable else "formula"
        return Alternative("activation", value, kind, "activation", f"{subject} through {text}")

    yield from map(alternative, _TEXTS, _TEXTS.values())
    yield Fit(lambda number: alternative(number, f"x sigmoid({number:.4g} x)"), (0.5, 2.0))
