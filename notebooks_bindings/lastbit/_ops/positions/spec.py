"""The spec of RoPE from positions."""

import copy
from random import Random

from lastbit._base import eager
from lastbit._base.arrays import Tensor
from lastbit._base.foreign import Keywords
from lastbit._ops.rope.operators import Pair
from lastbit._ops.rope.spec import eager_rope
from lastbit._ops.spec import DTYPES, Benchmark, Mode, Recorded, Spec, copying, peer
from lastbit._ops.tables.oracle import rope_exact_angles

from . import call, cases


def eager_rope_positions(
    q: Tensor, k: Tensor, position_ids: Tensor, config: Keywords, inv_freq: Tensor
) -> Pair:
    """Qwen3.5's rotary embedding, with the given frequencies, and then its rotation."""
    settings = peer("transformers", "Qwen3_5TextConfig").from_dict(copy.deepcopy(config))  # type: ignore[attr-defined]
    embedding = eager.function("Qwen3_5TextRotaryEmbedding")(settings)
    embedding.inv_freq = inv_freq
    cos, sin = embedding(q, position_ids.expand(3, -1, -1))
    return eager_rope(q, k, cos, sin)


def _draw(rng: Random) -> Keywords:
    return {
        "batch": rng.randint(1, 3),
        "tokens": rng.choice([1, rng.randint(2, 300)]),
        "heads": rng.randint(1, 9),
        "key_heads": rng.randint(1, 4),
        "head_size": rng.choice([64, 256, 256]),
        "largest_position": rng.choice([100, 262143, 2**24]),
        "mrope": rng.random() < 0.5,
    }


_MODE = Mode(
    ours=call.rope_positions,
    eager=eager_rope_positions,
    draw=_draw,
    recorded=[
        Recorded({"batch": 2, "tokens": 9, "key_heads": 1, "mrope": mrope, "dtype": dtype})
        for dtype in DTYPES
        for mrope in (False, True)
    ],
    benchmarks=[
        Benchmark(
            "RoPE from positions, T8192, 16/4 heads, 64 of 256",
            {"tokens": 8192, "heads": 16, "key_heads": 4},
        )
    ],
    peers=lambda inputs: {"copy": lambda: copying(inputs["q"], inputs["k"])},
)
POSITIONS = Spec(
    "rope_positions",
    rope_exact_angles,
    cases.rope_positions,
    (call.ROTATE,),
    {"rope_positions": _MODE},
)
