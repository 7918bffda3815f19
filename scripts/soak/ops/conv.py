"""The causal convolution, in prefill and in decode."""

from collections.abc import Callable, Sequence

import torch
from draws import DTYPES, Call, Draws, Tensors, eager_function

import lastbit as lb


def conv(draws: Draws) -> Call:
    update = draws.chance(0.4)
    width = draws.choice((4, 4, 4, draws.randint(1, 8)))
    channels = draws.choice((draws.size(16384), 2048 * draws.randint(1, 6)))
    most = max(min(draws.elements(), 1 << 28) // channels, 1)
    batch = draws.size(min(most, 512))
    tokens = (
        draws.choice((1, 1, draws.size(8))) if update else draws.count(min(most // batch, 1 << 16))
    )
    dtype = draws.choice(DTYPES)
    magnitude = draws.choice((1, 1, 1, 30, 1e-7, 1e-40))
    density = draws.choice((1, 1, 0.13))
    activation = draws.choice(("silu", "silu", None))
    biased = draws.chance(0.4)
    channels_last = draws.chance(0.7)  # as a model's projection leaves them

    def inputs() -> Tensors:
        shape = (batch, tokens, channels) if channels_last else (batch, channels, tokens)
        x = draws.normal(shape, dtype, magnitude, density)
        return {
            "x": x.mT if channels_last else x,
            "weight": draws.normal((channels, width), dtype, 0.5),
            "state": draws.normal((batch, channels, width), dtype, magnitude, density),
        } | ({"bias": draws.normal((channels,), dtype, magnitude)} if biased else {})

    def run(
        prefill: Callable[..., torch.Tensor], decode: Callable[..., torch.Tensor], x: Tensors
    ) -> Sequence[torch.Tensor]:
        if not update:
            return [prefill(x["x"], x["weight"], x.get("bias"), activation)]
        state = x["state"].clone()
        return [decode(x["x"], state, x["weight"], x.get("bias"), activation), state]

    return Call(
        f"B={batch} C={channels} T={tokens} W={width} {update=}",
        f"{dtype} {magnitude=} {density=} {activation=} {biased=} {channels_last=}",
        batch * channels * (tokens + width),
        inputs,
        lambda x: run(lb.causal_conv1d, lb.causal_conv1d_update, x),
        lambda x: run(
            eager_function("causal_conv1d_fn"), eager_function("causal_conv1d_update"), x
        ),
    )


DRAWS = {"conv": conv}
