"""The chunked rule with one of its stages wrong. The names are `gated_delta_rule_stages`'s."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lastbit import oracle
from lastbit._base.arrays import Array, numpy_dtype
from lastbit.checker._readings import Alternative

# slip: kind, name, text
_SLIPS = {
    "gamma exclusive": ("formula", "gate sum", "gamma leaves out each token's own gate"),
    "gamma unsummed": ("formula", "gate sum", "gamma is g itself, not its running sum"),
    "gamma global": ("carry", "gate sum", "gamma does not start anew in each chunk"),
    "gamma bfloat16": ("narrow arithmetic", "narrow gate", "gamma is rounded to BF16"),
    "gamma float16": ("narrow arithmetic", "narrow gate", "gamma is rounded to FP16"),
    "l negated": ("formula", "chunk inverse", "it inverts I - L"),
    "l undecayed": ("formula", "chunk decay", "L lacks its decay"),
    "l beta": ("formula", "chunk inverse", "L takes beta by column, not by row"),
    "l unscaled": ("formula", "chunk inverse", "L lacks beta"),
    "l dropped": ("formula", "no delta correction", "the inverse is left out"),
    "w undecayed": ("formula", "chunk decay", "W lacks exp(gamma)"),
    "w beta": ("formula", "beta form", "W lacks beta"),
    "u beta": ("formula", "beta form", "U lacks beta"),
    "w dropped": ("carry", "across chunks", "the correction ignores the incoming state"),
    "q undecayed": ("formula", "chunk decay", "q reads the incoming state without its decay"),
    "q dropped": ("carry", "across chunks", "the output ignores the incoming state"),
    "scores undecayed": ("formula", "chunk decay", "the scores lack their decay"),
    "k undecayed": ("formula", "chunk decay", "the update lacks the decay to the chunk's end"),
    "state undecayed": ("carry", "across chunks", "the incoming state is handed on undecayed"),
    "state dropped": ("carry", "across chunks", "the incoming state is not handed on"),
}


class Slip(NamedTuple):
    name: str
    chunk_size: int


def alternatives() -> Iterator[Alternative]:
    for size in (64, 32, 16, 128):
        for slip, (kind, name, text) in _SLIPS.items():
            text = f"In chunks of {size}, {text}"
            yield Alternative("stage", Slip(slip, size), kind, name, text)


def sequence(stage: Slip, state: Array, *arrays: Array) -> Array:
    """Takes q, k, v, g, beta and out of one sequence. Fills out, and returns the final state."""
    slip, size = stage
    offset: Array | int = 0

    def unless(name: str, x: Array, otherwise: Array = 1) -> Array:
        return otherwise if slip == name else x

    for start in range(0, arrays[0].shape[1], size):
        q, k, v, g, beta, out = (x[:, start : start + size].swapaxes(1, 2) for x in arrays)
        g, beta = g[..., None], beta[..., None]
        gamma = unless("gamma unsummed", g.cumsum(2), g) + offset
        if slip in ("gamma bfloat16", "gamma float16"):
            gamma = gamma.astype(np.float32).astype(numpy_dtype(slip.split()[1])).astype(np.float64)
        last = gamma[:, :, -1:]
        if slip == "gamma exclusive":
            gamma = gamma - g
            last = last - g[:, :, -1:] * (g.shape[2] == size)  # padding has no gate to leave out
        offset = unless("gamma global", 0, last)
        mask = np.tri(g.shape[2])
        decay = np.exp((gamma - gamma.swapaxes(2, 3)) * mask) * mask
        l = k @ k.swapaxes(2, 3) * unless("l unscaled", unless("l beta", beta, beta.swapaxes(2, 3)))
        l *= unless("l undecayed", decay) * {"l negated": -1, "l dropped": 0}.get(slip, 1)
        held = unless("w undecayed", np.exp(gamma)) * unless("w dropped", k @ state, 0)
        right_side = unless("u beta", beta) * v - unless("w beta", beta) * held
        delta = oracle.tri_solve(l, right_side, progress=False)
        scores = q @ k.swapaxes(2, 3) * unless("scores undecayed", decay, mask)
        past = unless("q undecayed", np.exp(gamma)) * unless("q dropped", q @ state, 0)
        out[...] = past + scores @ delta
        update = (k * unless("k undecayed", np.exp(last - gamma))).swapaxes(2, 3) @ delta
        state = unless("state dropped", state, 0) * unless("state undecayed", np.exp(last)) + update
    return state
