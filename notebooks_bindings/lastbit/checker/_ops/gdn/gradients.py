"""Sound gradients of the gated delta rule: autograd through a chunked form with rounded operands.

`lastbit.simulate` has no backward pass. These set only the bound; the truth is the oracle's.
"""

from itertools import pairwise

import numpy as np

from lastbit._base.arrays import Array, to_numpy, to_torch
from lastbit.checker._trial import Arrays

NAMES = ("q", "k", "v", "g", "beta", "initial_state")


def _rounded(x: Array, bits: int) -> Array:
    """To so many significant bits, in FP32's range, and likewise the gradient that comes back."""

    def cut(y: Array) -> Array:
        spread = y * (2.0 ** (24 - bits) + 1)  # Veltkamp's splitting
        return spread - (spread - y)

    if bits == 24:
        return x
    result = x + (cut(x) - x).detach()
    if result.requires_grad:
        result.register_hook(cut)
    return result


def _chunk(
    state: Array, bits: int, q: Array, k: Array, v: Array, g: Array, beta: Array
) -> tuple[Array, Array]:
    """Each is [B, H, C, ...]."""
    import torch

    def product(a: Array, b: Array) -> Array:
        return _rounded(a, bits) @ _rounded(b, bits)

    identity = g.new_ones(g.shape[-2]).diag()
    gamma = g.cumsum(-2)
    decay = (gamma - gamma.mT).tril().exp().tril()
    system = identity + (product(k, k.mT) * beta * decay).tril(-1)
    inverse = torch.linalg.solve_triangular(system, identity, upper=False, unitriangular=True)
    w = product(inverse, beta * gamma.exp() * k)
    delta = product(inverse, beta * v) - product(w, state)
    out = product(q * gamma.exp(), state) + product(product(q, k.mT) * decay, delta)
    last = gamma[..., -1:, :]
    return out, state * last.exp() + product((k * (last - gamma).exp()).mT, delta)


def gradients(case: Arrays, upstream: Arrays, chunk_size: int, bits: int) -> Arrays:
    """For the oracle's keywords, and the gradients of "out" and perhaps of "final_state"."""
    import torch

    def tensor(x: Array) -> Array:
        return to_torch(np.array(x, np.float32))

    # The caller may have set torch up for a server, in which autograd is off or narrow.
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
        leaves = {n: tensor(case[n]).requires_grad_() for n in NAMES if case[n] is not None}
        q, k, v, g, beta = (leaves[name].transpose(1, 2) for name in NAMES[:5])
        if case["use_qk_l2norm_in_kernel"]:
            q, k = (_rounded(x * (x.square().sum(-1, True) + 1e-6).rsqrt(), bits) for x in (q, k))
        q = q * (case["scale"] or k.shape[-1] ** -0.5)
        q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], dim=1) for x in (q, k))
        offsets = [0, v.shape[2]] if case["cu_seqlens"] is None else case["cu_seqlens"].tolist()
        shape = (len(v) * (len(offsets) - 1), v.shape[1], k.shape[3], v.shape[3])
        states = list(leaves.get("initial_state", v.new_zeros(shape)).split(len(v)))
        outs = []
        for n, (start, stop) in enumerate(pairwise(offsets)):
            for t in range(start, stop, chunk_size):
                arrays = (q, k, v, g[..., None], beta[..., None])
                parts = (x[:, :, t : min(t + chunk_size, stop)] for x in arrays)
                out, states[n] = _chunk(states[n], bits, *parts)
                outs.append(out)
        results = {"out": torch.cat(outs, 2).transpose(1, 2), "final_state": torch.cat(states)}
        loss = sum((results[name] * tensor(x)).sum() for name, x in upstream.items())
        found = torch.autograd.grad(loss, list(leaves.values()))
    return {name: to_numpy(x) for name, x in zip(leaves, found, strict=True)}
