"""Both forms of the gated delta rule."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from draws import DTYPES, Call, Draws, Tensors, eager_function

import lastbit as lb

HEAD_SIZES = (64, 64, 96, 128, 128, 128, 192, 256)
TOKEN_INPUTS = ("q", "k", "v", "g", "beta")
CHUNK = 64
MOST_CHUNKS = 160
"""Eager loops over the chunks on the host, so longer calls would take all the time."""


@dataclass(frozen=True)
class Sizes:
    batch: int
    lengths: Sequence[int]
    """Of the sequences in a row: there are several if the call is packed."""
    heads: int
    key_size: int
    value_size: int
    largest_group: int = 4
    """The most value heads that may share a key head."""


def prefill(draws: Draws, largest_group: int = 4) -> Call:
    """torch and cuBLAS pick their kernels by the number of matrices, so that is drawn first."""
    key_size, value_size = draws.choice(HEAD_SIZES), draws.choice(HEAD_SIZES)
    widest = max(CHUNK * key_size, CHUNK * value_size, key_size * value_size // 2)
    matrices = draws.count(draws.elements() // widest)
    chunks, heads, batch = draws.factors(matrices, draws.choice((4, 16, MOST_CHUNKS)), 128)
    lengths = [chunks * CHUNK - draws.choice((0, 0, 1, CHUNK - 1, draws.randrange(CHUNK)))]
    if batch == 1 and draws.chance(0.2):
        lengths += [draws.size(200) for _ in range(draws.randint(1, 3))]
    sizes = Sizes(batch, lengths, heads, key_size, value_size, largest_group)
    return _call(draws, "chunk_gated_delta_rule", sizes, matrices * widest)


def decode(draws: Draws, channel_gates: bool = False) -> Call:
    key_size, value_size = draws.choice(HEAD_SIZES), draws.choice(HEAD_SIZES)
    states = draws.count(draws.elements() // (key_size * value_size))
    heads, batch = draws.factors(states, 128)
    sizes = Sizes(batch, [draws.choice((1, 1, draws.size(40)))], heads, key_size, value_size)
    return _call(
        draws, "recurrent_gated_delta_rule", sizes, states * key_size * value_size, channel_gates
    )


def _call(
    draws: Draws, rule: str, sizes: Sizes, elements: int, channel_gates: bool = False
) -> Call:
    group, key_heads = draws.factors(sizes.heads, sizes.largest_group)
    dtype = draws.choice(DTYPES)
    decay = draws.choice((0, 0.01, 0.01, 0.3, 2, 16, 16, 200))
    density = draws.choice((1, 1, 0.13, 0.13, 0.01))
    magnitude = draws.choice((1, 1, 1, 1, 30, 1e-6, 1e-30, 1e-39, 1e-44))
    l2norm = draws.chance(0.75)
    state = draws.choice(("none", "none", "given", "given", "transposed"))
    heads_first = draws.chance(0.2)
    offsets = [0, *itertools.accumulate(sizes.lengths)]
    packed = len(sizes.lengths) > 1
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": l2norm}

    def tokens(heads: int, size: int, scale: float) -> torch.Tensor:
        if heads_first:
            shape = (sizes.batch, heads, offsets[-1], size)
            return draws.normal(shape, dtype, scale, density).transpose(1, 2)
        return draws.normal((sizes.batch, offsets[-1], heads, size), dtype, scale, density)

    def inputs() -> Tensors:
        gates = (sizes.batch, offsets[-1], sizes.heads)
        spread = 1 if l2norm else sizes.key_size**-0.5
        x = {
            "q": tokens(key_heads, sizes.key_size, spread),
            "k": tokens(key_heads, sizes.key_size, spread),
            "v": tokens(sizes.heads, sizes.value_size, magnitude),
            "g": -draws.normal(
                (*gates, sizes.key_size) if channel_gates else gates, torch.float32, decay
            ).abs(),
            "beta": draws.normal(gates, dtype).sigmoid(),
        }
        states = (sizes.batch * len(sizes.lengths), sizes.heads)
        if state == "given":
            shape = (*states, sizes.key_size, sizes.value_size)
            x["initial_state"] = draws.normal(shape, torch.float32, magnitude, density)
        elif state == "transposed":
            shape = (*states, sizes.value_size, sizes.key_size)
            x["initial_state"] = draws.normal(shape, torch.float32, magnitude, density).mT
        return x

    def ours(x: Tensors) -> Sequence[torch.Tensor]:
        cu_seqlens = offsets if packed else None
        return getattr(lb, rule)(**x, **options, cu_seqlens=cu_seqlens, profile=lb.profile_for())

    def eager_alone(x: Tensors) -> Sequence[torch.Tensor]:
        q, k, v, g, beta = (x[name] for name in TOKEN_INPUTS)
        if group > 1:  # as HF's layer does
            q, k = q.repeat_interleave(group, dim=2), k.repeat_interleave(group, dim=2)
        if channel_gates:
            body = eager_function("recurrent_kimi_delta_attention", "kimi_linear")
        else:
            body = eager_function(f"torch_{rule}")
        return body(q, k, v, g, beta, initial_state=x.get("initial_state"), **options)

    def eager(x: Tensors) -> Sequence[torch.Tensor]:
        if not packed:
            return eager_alone(x)
        # The gradients of slices would be added to each other's zeros, which turns -0 into +0.
        pieces = [
            whole.split(sizes.lengths, dim=1) if name in TOKEN_INPUTS else whole.split(1)
            for name, whole in x.items()
        ]
        sequences = (dict(zip(x, own, strict=True)) for own in zip(*pieces, strict=True))
        outs, states = zip(*map(eager_alone, sequences), strict=True)
        return torch.cat(outs, dim=1), torch.cat(states)

    shape = (
        f"B={sizes.batch} T={'+'.join(map(str, sizes.lengths))} Hk={key_heads} Hv={sizes.heads} "
        f"K={sizes.key_size} V={sizes.value_size}"
    )
    details = f"{dtype} {decay=} {density=} {magnitude=} {l2norm=} {state=} {heads_first=}"
    return Call(shape, details, elements, inputs, ours, eager, finite_only=True)


DRAWS: dict[str, Callable[[Draws], Call]] = {"prefill": prefill, "decode": decode}
if lb.profile_for() == "hf-5.17-hopper" and hasattr(lb, "gdn_decode_step"):  # not in lastbit 0.1
    DRAWS["channel_decode"] = partial(decode, channel_gates=True)
