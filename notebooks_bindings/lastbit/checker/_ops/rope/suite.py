"""RoPE's factors, and its case for any settings of them."""

from collections.abc import Iterator

import numpy as np

from lastbit import cases
from lastbit.checker._op import Op, with_nan
from lastbit.checker._suite import common
from lastbit.checker._suite.factors import Blame, Choice, Factor, Level, Settings, Size, size_of
from lastbit.checker._trial import UPSTREAM, Arrays, Trial

from .readings import HALF_WIDTH_TABLES

EXTRAS: tuple[Settings, ...] = (
    {"rows": 3, "heads": 3, "tokens": 3, "key-heads": "equal"},
    {"backward": "yes", "angles": "lanes"},
    {"backward": "yes", "size": "64x16"},
    {"backward": "yes", "layout": "swapped"},
    {"nan": "cos", "table-dtype": "float32"},
    {"nan": "q", "dtype": "float16"},
    {"nan": "q", "dtype": "float32"},
    {"rows": 64, "heads": 128, "tokens": 1},
    {"size": "128x128", "rows": 1, "heads": 32, "tokens": 513},
    {"rows": 1025, "heads": 2, "tokens": 1},
    {"rows": 1, "heads": 1, "tokens": 2**16 + 1},  # a grid's y and z axes end at 65535
)

_LONGEST_SQUARED = 256
_SIZES = ((64, 64), (128, 128))
_ODD_SIZES = (80, 256, 2, 6, 8, 32, 72, 96, 192, 512)
# The first is under half a head, or a kernel without a partial form could take it for half-width
# tables.
_PARTIAL_SIZES = ((64, 16), (256, 64), (96, 24), (80, 20), (192, 64), (128, 64), (128, 96))
_LENGTHS = (1, 2, 3, 4, 8, 15, 16, 17, 32, 63, 64, 65, 128, 129, 256, 257, 512, 1024, 2048, 4096)


def factors(op: Op) -> Iterator[Factor]:
    yield common.dtypes(op.contract.dtypes)
    yield Choice("size", tuple(_sizes(op)))
    yield common.rows(op.tries("batches"))
    yield common.heads(op.contract.heads)
    remainder = Blame("indexing", "partial block")
    yield Size(
        "tokens",
        "{} tokens",
        40,
        (*_LENGTHS, 8192),
        (65, 256, 8192),
        common.LONG_SEQUENCE,
        20,
        remainder,
    )
    key_heads = (
        Level("half", "when k has fewer heads than q", common.HEADS),
        Level("equal", "when k has as many heads as q", common.HEADS),
        Level("one", "when k has one head", common.HEADS),
        Level("two", "when k has 2 heads", common.HEADS, crossed=False, needs={"heads": 14}),
    )
    yield Choice("key-heads", key_heads[: 1 if op.contract.heads else None], simplest="equal")
    shared = Level(
        "shared", "when all rows share one table", Blame("indexing", "shared tables"), ("batches",)
    )
    yield Choice("tables", (Level("by-row"), shared))
    # With as many tokens as heads, a kernel that ignores the keyword cannot raise.
    square: Settings = {"tokens": 4, "key-heads": "equal"} if not op.contract.heads else {}
    blame = Blame("flag", "unsqueeze_dim")
    axis = Level("2", "with unsqueeze_dim=2", blame, ("unsqueeze_dim",), needs=square)
    yield Choice(
        "unsqueeze", (Level("1"), axis) if op.declared["layout"] == "bhsd" else (Level("1"),)
    )
    blame = Blame("interface", "float32 tables")
    wide = Level("float32", "with FP32 tables", blame, ("float32_tables",))
    yield Choice("table-dtype", (Level("same"), wide))
    transposed = "q and k transposed in memory, as HF passes them"
    yield common.layouts(common.strided("swapped", transposed, "model_layout"))
    yield from common.backward()

    text, blame = "where cos^2 + sin^2 is not 1, as under YaRN", Blame("formula", "scaled tables")
    angles = [Level("usual"), Level("scaled", text, blame)]
    angles.append(Level("zero", "when the sine is exactly 0", Blame("formula", "zero inputs")))
    if op.declared["table"] == "lane":
        text, blame = "when a pair's members have other angles", Blame("convention", "table layout")
        angles.append(Level("lanes", text, blame, ("lane_angles",)))
    yield Choice("angles", tuple(angles), hard=True)
    values = (
        Level("usual"),
        Level("huge", "on very large values", common.VALUE_RANGE),
        Level("tiny", "on very small values", common.VALUE_RANGE),
        Level("zeros", "on zeros and subnormals", Blame("formula", "zero inputs")),
    )
    yield Choice("values", values, hard=True)
    yield common.nans(("q", "k", "cos"))


def _sizes(op: Op) -> Iterator[Level]:
    level = common.rotary_size
    yield from map(level, op.contract.sizes or _SIZES)
    if not op.contract.sizes:
        yield from (level((n, n), "odd_sizes", crossed=n == 80) for n in _ODD_SIZES)
        yield level(_PARTIAL_SIZES[0], "partial_width")
        for size in _PARTIAL_SIZES[1:]:
            yield level(size, "partial_width", "odd_sizes", crossed=size[0] in (256, 96))


def _key_heads(s: Settings) -> int:
    heads = int(s["heads"])
    # The greatest divisor, since attention needs as many query heads for each key head.
    fewer = max((n for n in range(1, heads) if heads % n == 0), default=1)
    return {"half": fewer, "equal": heads, "one": 1, "two": 2}[str(s["key-heads"])]


def allows(s: Settings) -> bool:
    conflicts = (
        # A kernel that ignores the keyword would broadcast this to tokens times tokens.
        s["unsqueeze"] == "2" and int(s["tokens"]) > _LONGEST_SQUARED and _key_heads(s) == 1,
        s["tables"] == "shared" and s["rows"] == 1,
        s["key-heads"] == "two" and int(s["heads"]) % 2,
        s["table-dtype"] == "float32" == s["dtype"],
        s["backward"] == "yes" and s["nan"] != "none",
    )
    return not any(conflicts)


def build(op: Op, s: Settings) -> Arrays:
    dtype, heads, half = str(s["dtype"]), int(s["heads"]), s["dtype"] == "float16"
    powers = {"huge": 12, "tiny": -10} if half else {"huge": 100, "tiny": -90}
    drawn = cases.rope(
        batch=int(s["rows"]),
        tokens=int(s["tokens"]),
        heads=heads,
        key_heads=op.contract.heads[1] if op.contract.heads else _key_heads(s),
        head_size=size_of(s)[0],
        rotary_size=size_of(s)[1],
        dtype=dtype,
        table_dtype="float32" if s["table-dtype"] == "float32" else None,
        table_batch=1 if s["tables"] == "shared" else None,
        angles="lanes" if s["angles"] == "lanes" else _table_form(op),
        unsqueeze_dim=2 if s["unsqueeze"] == "2" or op.declared["layout"] == "bshd" else 1,
        magnitude=2.0 ** powers.get(str(s["values"]), 0),
        seed=op.seed(s),
    )
    case = {name: np.ascontiguousarray(drawn[name]) for name in ("q", "k", "cos", "sin")}
    if s["angles"] == "scaled":
        case |= {name: (case[name] * 1.375).astype(case[name].dtype) for name in ("cos", "sin")}
    elif s["angles"] == "zero":
        case["sin"][...] = 0
    for name in "qk":
        if s["values"] == "zeros":
            case[name][..., ::5] *= 0  # of both signs
            case[name].reshape(-1, size_of(s)[0])[1::7] *= 2.0 ** (-14 if half else -126)
        if s["backward"] == "yes":
            size = 2.0**-17 if s["upstream"] == "tiny" else 1.0
            upstream = op.random(s, f"upstream {name}", case[name].shape, dtype=dtype, scale=size)
            case[f"{UPSTREAM}{name}_out"] = (
                np.ones_like(upstream) if s["upstream"] == "sum" else upstream
            )
    if (name := str(s["nan"])) != "none":
        case[name] = with_nan(case[name], (0, 0))
    return case | ({"unsqueeze_dim": 2} if s["unsqueeze"] == "2" else {})


def _table_form(op: Op) -> str:
    table, pairing = op.declared["table"], op.declared["pairing"]
    if table in HALF_WIDTH_TABLES:
        return "pairs"
    return "doubled" if table == "even" or (table, pairing) == ("lane", "adjacent") else "halves"


def quarter_turn(op: Op, s: Settings) -> Trial:
    """Token i is the i-th unit vector, and every angle is a right angle."""
    size = size_of(s)[0]
    case = build(op, {**s, "tokens": size, "rows": 1})
    case["cos"][...], case["sin"][...] = 0, 1
    for name in "qk":
        np.moveaxis(case[name], op.axes(name, case).index("t"), 2)[...] = np.eye(size)
    return op.trial("quarter-turn", "hard", str(s["dtype"]), case)
