"""The factors of RoPE's tables, and the config and positions for any settings of them."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from lastbit._base.arrays import Array
from lastbit.checker._op import Op
from lastbit.checker._suite import common
from lastbit.checker._suite.factors import Blame, Choice, Factor, Level, Settings, Size, size_of

Config: TypeAlias = dict[str, object]

TYPES = ("linear", "dynamic", "yarn", "longrope", "llama3", "proportional")
YARN_VARIANTS = {
    "yarn_mscale": ("mscale", "mscale_all_dim"),
    "yarn_attention_factor": ("attention_factor",),
    "yarn_betas": ("beta_fast", "beta_slow"),
    "yarn_truncate": ("truncate",),
}
"""Each is a feature, and has these keys."""

_LIMIT = 4096
"""The length at which dynamic and longrope change their frequencies, in every config here."""
_THRESHOLD = (_LIMIT - 2, _LIMIT - 1, _LIMIT)
# Each side of where BF16 (256), TF32 and FP16 (2048) stop counting, and of FP16's range.
_POSITIONS = (
    1,
    7,
    40,
    255,
    256,
    257,
    2048,
    2049,
    *_THRESHOLD,
    32767,
    32769,
    65537,
    262143,
    1048575,
)
_SIZES = ((64, 64), (128, 128))
_PARTIAL_SIZES = ((256, 64), (128, 64), (80, 32))


def _scalings(pairs: int) -> dict[str, Config]:
    """The first word of each name is the type."""
    original = {"original_max_position_embeddings": _LIMIT}
    yarn: Config = {"factor": 16.0, **original, "max_position_embeddings": 16 * _LIMIT}
    longrope = {
        "short_factor": [1 + i / 64 for i in range(pairs)],
        "long_factor": [1.5 + i for i in range(pairs)],
        "max_position_embeddings": 32 * _LIMIT,
        "factor": 32.0,
        **original,
    }
    llama3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    return {
        "default": {},
        "linear": {"factor": 4.0},
        "linear-fraction": {"factor": 2.5},
        "dynamic": {"factor": 2.0, "max_position_embeddings": _LIMIT},
        "dynamic-fraction": {"factor": 3.5, "max_position_embeddings": _LIMIT},
        "dynamic-factor-1": {"factor": 1.0, "max_position_embeddings": _LIMIT},
        "yarn": yarn,
        "yarn-mscales-1": yarn | {"mscale": 1.0, "mscale_all_dim": 1.0},
        "yarn-mscales": yarn | {"mscale": 1.0, "mscale_all_dim": 0.5},
        "yarn-attention-factor": yarn | {"attention_factor": 0.875},
        "yarn-betas": yarn | {"beta_fast": 16.0, "beta_slow": 2.0},
        "yarn-untruncated": yarn | {"truncate": False},
        "yarn-own-factor": yarn | {"factor": 2.5},  # it is not the ratio of the two lengths
        "yarn-factor-1": yarn | {"factor": 1.0},
        "yarn-attention-factor-1": yarn | {"attention_factor": 1.0},
        # Its ramp ends past the last pair, and the next one's begins before the first.
        "yarn-long-ramp": {"factor": 2.0, "original_max_position_embeddings": 2**17},
        "yarn-short-ramp": yarn
        | {"original_max_position_embeddings": 128, "max_position_embeddings": 2048},
        "longrope": longrope,
        "longrope-attention-factor": longrope | {"attention_factor": 1.125},
        "longrope-own-factor": longrope | {"factor": 4.0},
        "longrope-no-factor": {key: x for key, x in longrope.items() if key != "factor"},
        "llama3": llama3 | {"original_max_position_embeddings": 8192},
        "llama3-other": {
            "factor": 32.0,
            "low_freq_factor": 2.0,
            "high_freq_factor": 3.0,
            **original,
        },
        "proportional": {"partial_rotary_factor": 0.25},
        "proportional-factor": {"partial_rotary_factor": 0.5, "factor": 8.0},
    }


def factors(op: Op) -> Iterator[Factor]:
    yield common.dtypes(op.contract.dtypes)
    yield Choice("size", tuple(_sizes(op)))
    yield common.rows(op.tries("batches"))
    ladder = (1, 2, 3, 16, 17, 64, 65, 257, 1024, 4097, 8192)
    yield Size("tokens", "{} tokens", 24, ladder, (1, 8192), common.LONG_SEQUENCE, least=24)
    blame = Blame("angle precision", "long positions")
    yield Size("reach", "position {}", 255, _POSITIONS, (*_THRESHOLD, 262143), blame, least=255)
    blame = Blame("formula", "theta")
    thetas = [
        Level(x, f"with a rope_theta of {x}", blame, crossed=i < 3)
        for i, x in enumerate(("10000", "500000", "10000000", "100", "5000000000"))
    ]
    yield Choice("theta", tuple(thetas))
    text, blame = "when head_dim is not hidden_size over the heads", Blame("convention", "head_dim")
    yield Choice("hidden", (Level("even"), Level("other", text, blame, ("own_head_dim",), False)))
    text, blame = "with 32-bit position_ids", Blame("interface", "index dtype")
    yield Choice("ids", (Level("int64"), Level("int32", text, blame, ("int32_positions",), False)))
    blame = Blame("indexing", "positions")
    orders = (
        Level("rising"),
        Level("falling", "when the positions fall", blame),
        Level("padded", "when the positions begin with repeats, as after left padding", blame),
        Level("consecutive", "on consecutive positions", blame),
        Level("restarting", "when the positions start anew, as in packing", blame, crossed=False),
    )
    yield Choice("order", orders)
    blame = Blame("convention", "M-RoPE axes")
    mrope = (
        Level("none"),
        Level("blocks", "with M-RoPE in blocks", blame, ("mrope",)),
        Level("interleaved", "with interleaved M-RoPE", blame, ("mrope_interleaved",)),
        Level("blocks-uneven", "with M-RoPE blocks of three sizes", blame, ("mrope",), False),
        Level(
            "interleaved-uneven",
            "with interleaved M-RoPE sections of three sizes",
            blame,
            ("mrope_interleaved",),
        ),
        Level("blocks-short", "with M-RoPE's time block the shortest", blame, ("mrope",), False),
        Level(
            "interleaved-thirds",
            "with interleaved M-RoPE sections that fill all pairs",
            blame,
            ("mrope_interleaved",),
            crossed=False,
        ),
    )
    yield Choice("mrope", mrope)
    blame = Blame("interface", "config spelling")
    needs: Settings = {"theta": "500000"}  # a reader that falls back on defaults must show
    spellings = [
        Level(
            v,
            f"when the config has only transformers {v}'s keys",
            blame,
            (f"spelling_{v}",),
            needs=needs,
        )
        for v in ("4", "5")
    ]
    yield Choice("spelling", (Level("both"), *spellings))
    yield common.layouts(far=False)
    scalings = [Level("default")]
    for name, keys in list(_scalings(1).items())[1:]:
        rope_type = name.partition("-")[0]
        variants = [f for f, own in YARN_VARIANTS.items() if rope_type == "yarn" and own[0] in keys]
        shown = {key: x for key, x in keys.items() if _scalings(1)[rope_type].get(key) != x}
        text = f"with the rope_type {rope_type}" + (f" and {shown}" if shown else "")
        if name == "longrope-no-factor":
            text, variants = f"{text} and no factor", ["implied_factor"]
        features, blame = (rope_type, *variants), Blame("formula", rope_type)
        needs = {"reach": 20000} if name.startswith("dynamic-") else {}
        scalings.append(Level(name, text, blame, features, name == rope_type, needs))
    yield Choice("scaling", tuple(scalings), hard=True)


def _sizes(op: Op) -> Iterator[Level]:
    level = common.rotary_size
    yield from map(level, op.contract.sizes or _SIZES)
    if not op.contract.sizes:
        yield from (level((n, n), "odd_sizes", crossed=n == 80) for n in (80, 2, 96, 256))
        yield from (level(x, "partial_width", crossed=x[0] == 256) for x in _PARTIAL_SIZES)


def allows(s: Settings) -> bool:
    size, width = size_of(s)
    conflicts = (
        "proportional" in str(s["scaling"]) and (size != width or s["mrope"] != "none"),
        width < 8 and (s["scaling"], s["mrope"]) != ("default", "none"),
    )
    return not any(conflicts)


def config(s: Settings) -> Config:
    """Usually in the spellings of transformers 4 and 5 at once."""
    size, width = size_of(s)
    scaling = {"rope_type": str(s["scaling"]).partition("-")[0]} | _scalings(width // 2)[
        str(s["scaling"])
    ]
    limit = scaling.pop("max_position_embeddings", 2**18)
    share = scaling.pop("partial_rotary_factor", width / size)
    if s["mrope"] != "none":
        # At 64 pairs these are Qwen3-VL's 24, 20 and 20.
        pairs = width // 2
        kind, height = str(s["mrope"]).partition("-")[2], pairs * 5 // 16
        height, across = {
            "uneven": (height, max(height * 2 // 3, 1)),
            "short": (pairs * 3 // 8,) * 2,  # Qwen2-VL's 16, 24 and 24
            "thirds": ((pairs + 1) // 3, pairs // 3),  # at 32 pairs, Qwen3.5's 11, 11 and 10
        }.get(kind, (height, height))
        scaling["mrope_section"] = [pairs - height - across, height, across]
        if "interleaved" in str(s["mrope"]):
            scaling["mrope_interleaved"] = True
    shared = {"rope_theta": float(s["theta"]), "partial_rotary_factor": share}
    hidden = 4 * size if s["hidden"] == "even" else 8 * size
    found: Config = {"head_dim": size, "hidden_size": hidden, "num_attention_heads": 4}
    found["max_position_embeddings"] = limit
    if s["spelling"] != "5":
        found |= shared | {"rope_scaling": None if scaling == {"rope_type": "default"} else scaling}
    if s["spelling"] != "4":
        found["rope_parameters"] = scaling | shared
    return found


def positions(op: Op, s: Settings) -> Array:
    """The last row climbs from 0 to the reach by ever larger steps, from which each pair's
    frequency can be measured. The other rows, and M-RoPE's other axes, stay below it."""
    rows, tokens, reach = int(s["rows"]), int(s["tokens"]), int(s["reach"])
    index = np.arange(tokens)
    if s["order"] == "consecutive" or not 1 < tokens <= reach:
        last = (reach - index[::-1]) % (reach + 1)
    else:
        last = index + np.rint(np.geomspace(1, reach - tokens + 2, tokens)).astype(np.int64) - 1
    if s["order"] == "falling":
        last = last[::-1]
    elif s["order"] == "padded":
        last[: tokens // 3] = 1
    elif s["order"] == "restarting":
        last = np.roll(last, tokens // 3)
    shape = (rows, tokens) if s["mrope"] == "none" else (3, rows, tokens)
    shares = op.random(s, "positions", shape, distribution="uniform", dtype="float64")
    found = (shares * (last + 1)).astype(np.int64)
    found.reshape(-1, tokens)[rows - 1] = last
    return found.astype(str(s["ids"]))
