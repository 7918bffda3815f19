"""The convolution's factors, and its case for any settings of them."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from lastbit.checker._op import Op
from lastbit.checker._ops import pools, simple
from lastbit.checker._suite import common
from lastbit.checker._suite.factors import Blame, Choice, Factor, Level, Settings
from lastbit.checker._trial import Arrays

_WITH_STATE = ("state", "final-state")
"""The levels of "upstream" that go with a state."""
EXTRAS: tuple[Settings, ...] = (
    *({"pool": "pool", "tokens": n} for n in (2, 3, 4, 5)),
    *({"history": "state", "tokens": n} for n in (2, 3, 4, 5, 64, 129, 1024)),
    {"history": "state", "packing": "ragged"},
    {"pool": "padded-pool", "packing": "ragged"},
    {"history": "state", "taps": "2", "tokens": 1},
    {"history": "state", "bias": "yes", "tokens": 1},
    {"history": "state", "dtype": "float32"},
    {"pool": "pool", "packing": "empty"},
    {"pool": "pool", "rows": 257, "tokens": 1},
    {"pool": "pool", "layout": "far", "tokens": 1},
    {"rows": 1025, "tokens": 1},
    {"size": "8192", "rows": 9, "tokens": 1},
    {"packing": "ragged", "rows": 2, "nan": "x"},
    {"packing": "ragged", "rows": 257, "tokens": 8},
    {"backward": "yes", "bias": "yes"},
    {"backward": "yes", "values": "huge-x"},
    {"backward": "yes", "packing": "ragged"},
    {"backward": "yes", "layout": "transposed"},
    *({"upstream": level, "tokens": n} for level in _WITH_STATE for n in (1, 2, 3, 4)),
    {"upstream": "final-state", "packing": "ragged"},
)

_SHORT = (1, 3, 2, 5)
"""The lengths of packed sequences, beside the long ones. Most are shorter than the filter."""
_MAX_CALLS = 65


def factors(op: Op) -> Iterator[Factor]:
    yield common.dtypes(op.contract.dtypes)
    yield simple.sizes(op, "when the number of channels is {}", (64, 256, 8192), (100, 1, 3, 1027))
    yield common.rows(op.tries("batches"), "{} sequences")
    yield simple.tokens()
    blame = Blame("indexing", "filter width")
    others = (Level(n, f"with {n} taps", blame, ("other_widths",), n == "2") for n in "2318")
    yield Choice("taps", (Level("4"), *others))
    with_bias = Level("yes", "with a bias", Blame("formula", "bias term"), ("bias",))
    yield Choice("bias", (Level("no"), with_bias))
    with_state = Level("state", "with a state", Blame("carry", "state"), ("state",))
    yield Choice("history", (Level("none"), with_state))
    needs: Settings = {"rows": 3, "history": "state"}
    pooled = pools.levels("", "on a pool of states", pools.POOL, needs, "state", "state_pool")
    yield Choice("pool", (Level("none"), *pooled))
    packed = partial(
        Level, blame=Blame("carry", "packing"), needs={"rows": 6}, shows="packed equals separate"
    )
    empty = ("packing", "empty_sequences")
    packing = (
        Level("none"),
        packed("ragged", "on packed sequences", features=("packing",)),
        packed("empty", "when a packed sequence is empty", features=empty, crossed=False),
    )
    yield Choice("packing", packing)
    text = "x as [B, T, C] in memory, as HF passes it"
    yield common.layouts(common.strided("transposed", text, "model_layout"))
    stateful = partial(Level, needs={"backward": "yes", "history": "state"})
    to_state = ("gradients", "initial_state_gradients")
    yield from common.backward(
        stateful("state", "in the backward pass of a call with a state", features=to_state),
        stateful(
            "final-state",
            "with a gradient of the final state",
            features=(*to_state, "state_gradients"),
        ),
    )
    yield from simple.hard_values(["x"])


def allows(op: Op, s: Settings) -> bool:
    packed, step = s["packing"] != "none", op.contract.max_tokens
    with_state = s["history"] != "none" or step is not None
    conflicts = (
        int(s["rows"]) > 1 and not packed and not op.tries("batches"),
        s["rows"] == 1 and (s["packing"] == "empty" or s["pool"] == "padded-pool"),
        s["pool"] != "none" and s["history"] == "none",
        with_state and s["taps"] == "1",
        (with_state and s["backward"] == "yes") != (s["upstream"] in _WITH_STATE),
        s["backward"] == "yes" and (s["pool"] != "none" or step is not None),
        s["layout"] == "far"
        and s["pool"] != "pool"
        and (packed or with_state or s["bias"] == "yes"),
        step is not None and (packed or int(s["tokens"]) > _MAX_CALLS * step),
    )
    return not any(conflicts)


def _lengths(s: Settings) -> list[int]:
    """The last sequence has the set number of tokens, and none has more."""
    tokens = int(s["tokens"])
    short = (0, *_SHORT[1:]) if s["packing"] == "empty" else _SHORT
    pattern = (tokens, *short, tokens * 2 // 5 | 1)
    return [min(pattern[i % len(pattern)], tokens) for i in reversed(range(int(s["rows"])))]


def state_length(op: Op, taps: int) -> int:
    return taps - (op.declared["state_length"] == "W-1")


def draw(op: Op, s: Settings) -> Arrays:
    rows, channels, tokens, taps = (int(s[n]) for n in ("rows", "size", "tokens", "taps"))
    random = partial(op.random, s, dtype=s["dtype"])
    offsets = np.cumsum([0, *_lengths(s)]).astype(np.int32)
    shape = (rows, channels, tokens) if s["packing"] == "none" else (1, channels, int(offsets[-1]))
    case = {"x": random("x", shape), "weight": random("weight", (channels, taps), scale=0.5)}
    if s["bias"] == "yes":
        case["bias"] = random("bias", (channels,))
    if s["packing"] != "none":
        case["cu_seqlens"] = offsets
    if s["pool"] != "none":
        padded = s["pool"] == "padded-pool"
        case["state_indices"] = pools.indices([rows], op.declared, padded=padded)
        rows += pools.SPARE_SLOTS
    if s["history"] != "none":
        case["state"] = random("state", (rows, channels, state_length(op, taps)))
    return case
