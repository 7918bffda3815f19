"""The gated delta rule's factors, and its case for any settings of them."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lastbit import cases
from lastbit._base.arrays import Array, numpy_dtype
from lastbit.checker._op import Op, with_nan
from lastbit.checker._ops import pools
from lastbit.checker._readings import number_in
from lastbit.checker._suite import common
from lastbit.checker._suite.factors import Blame, Choice, Factor, Level, Settings, Size, size_of
from lastbit.checker._trial import UPSTREAM, Arrays

from . import raw_gates, token_states
from .conventions import FLAG, in_declared_form

REGIMES: tuple[Settings, ...] = ({}, {"tokens": 1})
"""Prefill and decode."""
EXTRAS: tuple[Settings, ...] = (
    {"backward": "yes", "state": "none", "l2norm": "off", "tokens": 33},
    {"backward": "yes", "grouping": "2", "tokens": 20, "rows": 1},
    {"backward": "yes", "packing": "ragged", "tokens": 70, "heads": 1},
    {"backward": "yes", "rows": 1, "heads": 4, "tokens": 150},  # enough values to show a bias
    {"backward": "yes", "gates": "sum-112"},
    {"backward": "yes", "gates": "absent", "tokens": 70, "rows": 1},
    *({"backward": "yes", "norms": x, "tokens": 70, "rows": 1} for x in ("large", "tiny")),
    *({"backward": "yes", "zeros": x, "tokens": 70, "rows": 1} for x in ("beta", "all")),
    {"backward": "yes", "packing": "falling", "state": "none", "tokens": 70, "heads": 1},
    {"state": "none", "rows": 32, "tokens": 1},  # the results are proportional to beta
    {"state": "none", "beta": "small"},
    {"state": "none", "l2norm": "off", "tokens": 7},
    {"state": "none", "tokens": 64},
    {"beta": "zero", "gates": "zero"},
    {"beta": "zero", "gates": "slow", "tokens": 513},
    {"beta": "zero", "gates": "steep", "tokens": 1},  # nothing hides a state that decays too little
    {"beta": "once", "gates": "slow", "tokens": 2049},
    {"beta": "one", "gates": "zero"},
    # Only an idle state shows, in any class, that a pool or a gate's parameters lose bits.
    *({"beta": "zero", "state": "pool", "tokens": n} for n in (1, 20)),
    {"beta": "zero", "state": "token-pool", "gates": "zero"},
    {"beta": "zero", "parameters": "float32"},
    {"state": "token-pool", "tokens": 2},
    {"state": "token-pool", "tokens": token_states.MAX_TOKENS},
    {"state": "token-pool", "packing": "ragged"},
    {"state": "pool", "packing": "ragged", "tokens": 20},
    {"nan": "v", "packing": "ragged"},
    {"nan": "last", "packing": "ragged"},
    {"nan": "k", "tokens": 1},
    {"nan": "v", "dtype": "float16"},
    {"nan": "v", "dtype": "float32"},
    {"rows": 3, "heads": 3, "tokens": 3},
    {"rows": 1, "heads": 48, "tokens": 3},
    {"rows": 64, "heads": 16, "tokens": 1},
    {"rows": 1025, "heads": 1, "tokens": 1},
    {"rows": 257, "heads": 1, "tokens": 1, "state": "pool"},
    {"layout": "far", "state": "pool", "tokens": 1},
    {"indices": "int64", "packing": "ragged", "tokens": 20},
    {"indices": "int64", "state": "pool", "tokens": 1},
    *({"layout": "column", "state": "pool", "tokens": n} for n in (1, 20)),
    *({"packing": "empty-ends", "state": x, "tokens": 20} for x in ("none", "pool")),
    {"size": "128x128", "rows": 8, "heads": 32, "grouping": "2", "tokens": 1},
    {"size": "128x128", "rows": 1, "heads": 32, "grouping": "2", "tokens": 257},
    {"packing": "ragged", "rows": 257, "heads": 1, "tokens": 3},
)

_SIZES = ((64, 64), (128, 128))
_ODD_SIZES: tuple[tuple[int, int], ...] = (
    (96, 192),
    (24, 40),
    (128, 64),
    (16, 16),
    (32, 8),
    (256, 256),
)
_ODD_SIZES += ((64, 128), (80, 80), (22, 13))
_LENGTHS = (1, 2, 3, 4, 8, 15, 16, 17, 32, 33, 63, 64, 65, 127, 128, 129, 192, 256, 257, 513)
_LONG = (1024, 2048, 4096, 8192)
# The mean of -g. exp overflows FP16 past 11 and FP32 past 88, and vanishes from FP32 past -104.
_DECAYS = {
    "zero": 0,
    "slow": 1e-4,
    "sum-14": 14 / 64,
    "sum-96": 96 / 64,
    "sum-112": 112 / 64,
    "steep": 20,
}
_BETAS = {"zero": (0, 0), "small": (0, 0.02), "high": (0.85, 1), "one": (1, 1), "to-2": (0, 2)}
_COSINES = {"equal": 1, "near": 0.99, "similar": 0.7, "opposed": 0.99}
_MILD_GATES = ("usual", "zero", "slow")
_STRONG_DECAY = Blame("exponent range", "strong decay")
_ZERO_INPUTS = Blame("formula", "zero inputs")
_PACKING = Blame("carry", "packing")


def factors(op: Op) -> Iterator[Factor]:
    yield common.dtypes(op.contract.dtypes)
    yield from _shapes(op)
    yield from _ways_to_call(op)
    yield from _values(op)


def _shapes(op: Op) -> Iterator[Factor]:
    contract = op.contract
    text, blame = "at K = {} and V = {}", Blame("indexing", "head size")
    sizes = [common.size_level(size, text, blame) for size in contract.sizes or _SIZES]
    for i, size in enumerate(() if contract.sizes else _ODD_SIZES):
        sizes.append(common.size_level(size, text, blame, "odd_sizes", crossed=i < 2))
    yield Choice("size", tuple(sizes))
    yield common.rows(op.tries("batches"), "{} sequences")
    yield common.heads(contract.heads)
    # A kernel that is fed a few tokens at a time never sees the length.
    longest = 513 if (contract.max_tokens or 8192) < 64 else 8192
    yield Size(
        "tokens",
        "{} tokens",
        usual=83 if contract.quick else 150,
        ladder=_LENGTHS + _LONG[: 0 if contract.quick else 2 if longest < 8192 else None],
        crossed=(3, 64, 65, 257, longest),
        blame=common.LONG_SEQUENCE,
        least=75,
        remainder=Blame("indexing", "partial chunk"),
        chunked=Blame("carry", "across chunks"),
        shows="causal",
    )
    blame, feature = Blame("indexing", "head mapping"), ("grouped_heads",)
    grouping = (
        Level("1"),
        Level("2", "with 2 value heads to a key head", blame, feature),
        Level("3", "with 3 value heads to a key head", blame, feature, needs={"heads": 6}),
        Level("8", "with 8 value heads to a key head", blame, feature, False, {"heads": 16}),
        Level("all", "with one key head for all value heads", blame, feature),
    )
    yield Choice("grouping", grouping[: 1 if contract.heads else None])


def _ways_to_call(op: Op) -> Iterator[Factor]:
    def packed(value: str, text: str, *features: str, crossed: bool = True) -> Level:
        features, shows = ("packing", *features), "packed equals separate"
        return Level(value, text, _PACKING, features, crossed, {"rows": 3}, shows)

    def split(value: str, text: str) -> Level:
        blame = Blame("carry", "split run")
        return Level(
            value, text, blame, ("initial_state",), value == "once", {}, "split equals whole"
        )

    packing = (
        Level("none"),
        # It comes first, since a kernel that ignores the offsets cannot raise without states.
        replace(
            packed("fresh", "on packed sequences without initial states", crossed=False),
            needs={"rows": 3, "state": "none"},
            decides=False,
        ),
        packed("ragged", "on packed sequences of different lengths"),
        # It differs from the one before only in its offsets, which a kernel may have cached.
        packed("falling", "on packed sequences, the longest first", crossed=False),
        packed("equal", "on packed sequences of one length"),
        packed("empty", "when a packed sequence is empty", "empty_sequences", crossed=False),
        packed(
            "empty-ends", "when the outer sequences are empty", "empty_sequences", crossed=False
        ),
    )
    yield Choice("packing", packing)
    text, blame = "with 64-bit offsets and indices", Blame("interface", "index dtype")
    wide = Level("int64", text, blame, ("int64_indices",), False)
    yield Choice("indices", (Level("int32"), wide))
    carry = Blame("carry", "initial state")
    states = (
        Level("given", "with an initial state", carry, ("initial_state",)),
        Level("none", "without an initial state", carry),
        *pools.levels(
            "", "on a pool of states", pools.POOL, {"rows": 3}, "initial_state", "state_pool"
        ),
        *pools.levels(
            "token-",
            "when the state after each token is stored",
            Blame("carry", "token states"),
            {"rows": 3, "tokens": 4},
            "initial_state",
            "token_states",
        ),
    )
    yield Choice("state", states, simplest="none")
    yield raw_gates.parameters(op.declared["gate"] == "raw")
    flag, shows = Blame("flag", "l2norm"), "flags have their effect"
    on, off = f"with {FLAG}=True", f"with {FLAG}=False"
    l2norm = (Level("on", on, flag, ("l2norm",)), Level("off", off, flag, shows=shows))
    yield Choice("l2norm", l2norm, simplest="off")
    scale = Level("given", "with scale=", Blame("flag", "scale keyword"), ("scale",))
    yield Choice("scale", (Level("default"), scale))
    blame = Blame("flag", "flag changes output")
    unasked = Level("unasked", "with output_final_state=False", blame, shows=shows)
    yield Choice("final-state", (Level("asked"), unasked))
    in_calls = "when calls hand on the state"
    yield Choice("split", (Level("no"), split("once", in_calls), split("often", in_calls)))
    yield common.layouts(
        common.strided("swapped", "the head and token axes swapped in memory"),
        common.strided("column", "state_indices that are a column of a table", crossed=False),
    )
    text, features = "with a gradient of the final state", ("gradients", "state_gradients")
    yield from common.backward(Level("state", text, None, features, needs={"backward": "yes"}))


def _values(op: Op) -> Iterator[Factor]:
    """Where a failure needs several hard values, the first names it."""
    hardest = {"gates": "slow", "beta": "high"}
    keys = (
        Level("random"),
        Level("equal", "on equal keys", common.PARALLEL_KEYS, needs=hardest),
        Level("near", "on near-parallel keys", common.PARALLEL_KEYS, needs=hardest),
        Level("similar", "on keys with a cosine of 0.7", common.PARALLEL_KEYS, (), False),
        Level("opposed", "on keys of alternating sign", common.PARALLEL_KEYS, (), False, hardest),
    )
    yield Choice("keys", keys, hard=True)
    gates = (
        Level("usual", "when g is not 0"),
        Level("zero", "when g is exactly 0", _ZERO_INPUTS),
        Level("slow", "under slow decay (g near -1e-4)", Blame("carry", "slow decay")),
        Level("sum-14", "when 64 gates sum to about -14", _STRONG_DECAY, crossed=False),
        Level("sum-96", "when 64 gates sum to about -96", _STRONG_DECAY, crossed=False),
        Level("sum-112", "when 64 gates sum to about -112", _STRONG_DECAY),
        Level("steep", "with gates down to -40", _STRONG_DECAY),
        Level("spike", "when one gate is -300", _STRONG_DECAY),
        Level("by-head", "when some heads decay fast and others slowly", _STRONG_DECAY, (), False),
        Level("closed", "when a gate is -inf", _STRONG_DECAY, ("infinite_gate",), False),
        Level("absent", "with g=None", Blame("flag", "no gate"), ("no_gate",), False),
    )
    yield Choice("gates", gates, hard=True, simplest="zero")
    betas = (
        Level("usual"),
        Level("zero", "when beta is exactly 0", _ZERO_INPUTS, ("initial_state",)),
        Level("once", "when beta is 0 after the first token", _ZERO_INPUTS, crossed=False),
        Level("high", "with beta near 1", Blame("formula", "beta near 1"), crossed=False),
        Level("one", "when beta is exactly 1", Blame("formula", "beta of 1")),
        Level("to-2", "with beta up to 2", Blame("formula", "beta above 1"), ("beta_to_2",)),
        Level("small", "with beta below 0.02", Blame("formula", "small beta"), crossed=False),
        Level(
            "float32",
            "with an FP32 beta beside 16-bit q, k and v",
            Blame("interface", "float32 beta"),
            ("float32_beta",),
        ),
    )
    yield Choice("beta", betas, hard=True)
    values = (
        Level("usual"),
        Level("huge", "when v and the state are very large", common.VALUE_RANGE),
        Level("tiny", "when v and the state are very small", common.VALUE_RANGE),
    )
    yield Choice("values", values, hard=True)
    norms = (
        Level("usual"),
        Level("tiny", "when q and k are very short", common.VALUE_RANGE, ("l2norm",)),
        Level("large", "when q and k have norms near 16", common.VALUE_RANGE, ("l2norm",), False),
        Level("huge", "when q and k are very long", common.VALUE_RANGE, ("l2norm",)),
    )
    yield Choice("norms", norms, hard=True)
    zeros = [
        Level(name, f"when {name} is exactly 0 for some tokens", _ZERO_INPUTS, crossed=False)
        for name in ("q", "k", "v", "g", "beta")
    ]
    together = Level("all", "when q, k, v, g and beta are each 0 for some tokens", _ZERO_INPUTS)
    yield Choice("zeros", (Level("none"), *zeros, together), hard=True)
    with_state = ("initial_state",) if op.tries("initial_state") else ()
    nans = common.nans(("q", "k", "v", "g", "beta", *with_state))
    last = replace(nans.levels[1], value="last", text="with NaNs where the last sequence begins")
    yield replace(nans, levels=(*nans.levels, last))


def allows(op: Op, s: Settings) -> bool:
    packed, pooled = s["packing"] != "none", "pool" in str(s["state"])
    in_pieces = op.contract.max_tokens or op.contract.token_multiple
    by_token, narrow = "token" in str(s["state"]), op.declared["state_dtype"] != "float32"
    idle, heads = s["beta"] == "zero", int(s["heads"])
    fed = int(s["tokens"]) > (op.contract.max_tokens or int(s["tokens"]))
    conflicts = (
        int(s["rows"]) > 1 and not packed and not op.tries("batches"),
        s["grouping"] != "all" and heads % int(s["grouping"]) != 0,
        s["grouping"] == "all" and heads == 1,
        packed and (in_pieces or s["layout"] == "far"),
        pooled and (op.contract.token_multiple or s["final-state"] == "unasked"),
        s["indices"] == "int64" and not (packed or pooled),
        s["layout"] == "column" and not pooled,
        s["layout"] == "far" and "padded" in str(s["state"]),
        s["packing"] == "empty-ends" and int(s["rows"]) < 3,
        (s["packing"] == "empty" or "padded" in str(s["state"])) and int(s["rows"]) < 2,
        s["packing"] == "fresh" and s["state"] != "none",
        s["split"] != "no" and (packed or pooled or int(s["tokens"]) < 2),
        s["upstream"] == "state" and s["final-state"] == "unasked",
        s["backward"] == "yes" and (pooled or not _has_gradients(op, s)),
        pooled and op.declared["state_dtype"] == "float16" and s["values"] != "usual",
        "float32" in (s["beta"], s["parameters"]) and s["dtype"] == "float32",
        s["norms"] != "usual" and s["l2norm"] == "off",
        s["nan"] == "initial_state" and s["state"] == "none",
        s["gates"] == "absent" and (s["nan"] == "g" or s["zeros"] != "none"),
        by_token and (fed or int(s["tokens"]) > token_states.MAX_TOKENS),
        pooled and fed and narrow,  # each call would round it
        by_token and narrow and idle and s["gates"] != "zero",  # and so may each token
        op.declared["gate"] == "raw" and not _has_raw_form(op, s),
        # One hard value would hide the other.
        s["keys"] != "random" and s["beta"] not in ("usual", "high"),
        s["keys"] != "random" and s["gates"] not in _MILD_GATES,
        s["norms"] == "tiny" and (s["values"] != "usual" or s["keys"] != "random"),
        s["norms"] == "tiny" and s["gates"] not in _MILD_GATES,  # one token would make up a tile
        idle and (s["state"] == "none" or s["norms"] != "usual" or s["values"] != "usual"),
        idle and s["gates"] not in _MILD_GATES and s["tokens"] != 1,
    )
    return not any(conflicts)


def _has_raw_form(op: Op, s: Settings) -> bool:
    """Softplus gives no infinity, and a sigmoid nothing above 1."""
    too_large = s["beta"] == "to-2" and number_in(op.declared, "beta_factor") < 2
    return not (too_large or s["beta"] == "float32" or s["gates"] in ("closed", "absent"))


def _has_gradients(op: Op, s: Settings) -> bool:
    # The oracle's gradients are of the standard form, which only these conventions keep.
    kept = {"scale", "state_layout", "l2norm", "padding_slot", "state_dtype"}
    mild = (
        s["gates"] in (*_MILD_GATES, "absent")
        and s["keys"] in ("random", "near")
        and s["values"] == "usual"
        and s["norms"] != "huge"
        and s["zeros"] in ("none", "beta")
    )
    return (
        dict(op.contract.conventions).keys() <= kept
        and not op.tries("channel_gates")
        # Autograd through many a sound forward pass gives NaN on the other hard values, so only a
        # kernel that claims gradients is held to them there.
        and (mild or op.requires("gradients"))
        and s["gates"] != "closed"
        and (s["split"], s["nan"]) == ("no", "none")
    )


def cost(s: Settings) -> float:
    key_size, value_size = size_of(s)
    state = 24  # a state takes as long to draw and to grade as this many tokens
    per_head = (int(s["tokens"]) + state) * max(key_size * value_size / 64**2, 0.5)
    if "token" in str(s["state"]):
        per_head *= int(s["tokens"])
    return int(s["rows"]) * int(s["heads"]) * per_head * (4 if s["backward"] == "yes" else 1)


def cuts(s: Settings) -> tuple[int, ...]:
    tokens = int(s["tokens"])
    wanted = {"once": (tokens // 4 | 1,), "often": (1, 2, 63, 64, 65)}.get(str(s["split"]), ())
    return tuple(cut for cut in wanted if cut < tokens)


def build(op: Op, s: Settings) -> Arrays:
    dtype, rows = str(s["dtype"]), int(s["rows"])
    lengths = _lengths(s)
    case = _tokens(op, s, (rows, int(s["tokens"])) if lengths is None else (1, sum(lengths)))
    for name in ("q", "k", "v") if s["beta"] == "float32" else ("q", "k", "v", "beta"):
        case[name] = case[name].astype(numpy_dtype(dtype))
    case |= {"initial_state": None, FLAG: s["l2norm"] == "on"}
    state_shape = (rows, case["v"].shape[2], *size_of(s))
    if pooled := "pool" in str(s["state"]):
        shape = [rows]
        if "token" in str(s["state"]):
            shape.append(int(s["tokens"]))
            case[token_states.KEYWORD] = token_states.accepted(*shape)
        slots = pools.indices(shape, op.declared, padded="padded" in str(s["state"]))
        case |= {"state_indices": slots, "inplace_state": True}
        state_shape = (slots.size + pools.SPARE_SLOTS, *state_shape[1:])
    if s["state"] != "none":
        case["initial_state"] = op.random(s, "state", state_shape, scale=_magnitude(s) / 4)
        if pooled:
            case["initial_state"] = case["initial_state"].astype(
                numpy_dtype(op.declared["state_dtype"])
            )
    if lengths is not None:
        case["cu_seqlens"] = np.cumsum([0, *lengths]).astype(np.int32)
    if s["scale"] == "given":
        case["scale"] = 0.5
    if s["final-state"] == "unasked":
        case["output_final_state"] = False
    if s["backward"] == "yes":
        size = 2.0**-17 if s["upstream"] == "tiny" else 1.0
        upstream = op.random(s, "upstream", case["v"].shape, dtype=dtype, scale=size)
        case[UPSTREAM + "out"] = np.ones_like(upstream) if s["upstream"] == "sum" else upstream
    if s["upstream"] == "state":
        case[UPSTREAM + "final_state"] = op.random(s, "upstream state", state_shape, scale=0.25)
    case = in_declared_form(case, op.declared)
    if s["parameters"] == "float32":
        case |= raw_gates.in_float32(case)
    for name in case.keys() & {"cu_seqlens", "state_indices"}:
        case[name] = case[name].astype(str(s["indices"]))
    if s["nan"] == "last":  # they reach an earlier row or head that reads past its own end
        start = sum(lengths[:-1]) if lengths else 0
        case |= {name: with_nan(case[name], (-1, start, -1)) for name in "qkv"}
    elif (name := str(s["nan"])) != "none":
        name = name if name in case else {"g": "a", "beta": "b"}[name]
        case[name] = with_nan(case[name], (0,) * case[name].ndim)
    return case


def _lengths(s: Settings) -> list[int] | None:
    """Those of the packed sequences. One has the set number of tokens, and none has more."""
    rows, tokens, packing = int(s["rows"]), int(s["tokens"]), str(s["packing"])
    if packing == "none":
        return None
    ragged = (tokens, tokens * 2 // 5 | 1, 1, 64, tokens * 3 // 4 | 1, 2)
    pattern = {"equal": (tokens,), "empty": (tokens, 0, ragged[1])}.get(packing, ragged)
    lengths = [min(pattern[i % len(pattern)], tokens) for i in range(rows)]
    if packing == "empty-ends":
        return [0, *lengths[:-2], 0]
    return lengths if packing == "falling" else lengths[::-1]


def _magnitude(s: Settings) -> float:
    powers = {"huge": 7, "tiny": -4} if s["dtype"] == "float16" else {"huge": 24, "tiny": -30}
    return 2.0 ** powers.get(str(s["values"]), 0)


def _tokens(op: Op, s: Settings, shape: tuple[int, int]) -> Arrays:
    """q, k, v, g and beta in FP32, for so many rows and tokens."""
    heads, (key_size, value_size) = int(s["heads"]), size_of(s)
    key_heads = 1 if s["grouping"] == "all" else heads // int(s["grouping"])
    # It keeps memory across chunks, and yet has an effect within a few tokens.
    usual_decay = max(0.02, 0.3 / int(s["tokens"]))
    case = cases.gated_delta_rule(
        batch=shape[0],
        tokens=shape[1],
        heads=heads,
        key_heads=op.contract.heads[1] if op.contract.heads else key_heads,
        key_size=key_size,
        value_size=value_size,
        dtype="float32",
        similarity=_COSINES.get(str(s["keys"]), 0),
        decay=_DECAYS.get(str(s["gates"]), usual_decay),
        beta_range=_BETAS.get(str(s["beta"]), (0, 1)),
        magnitude=_magnitude(s),
        seed=op.seed(s),
    )
    # As in a model, a query leans toward its key. If q . k could cancel, so could a short case's
    # whole output, and its error would be a matter of luck.
    k = _unit(case["k"])
    q = _unit(case["q"])
    against = np.minimum(np.einsum("...i,...i", q, k), 0)[..., None]
    q = _unit(q + (np.float32(0.5) - against) * k)
    if s["keys"] == "opposed":
        k[:, 1::2] *= -1
    arrays = {"q": q * _norms(op, s, "q", q), "k": k * _norms(op, s, "k", k)}
    arrays |= {name: case[name] for name in ("v", "g", "beta")}
    _mark(s, arrays)
    if op.tries("channel_gates"):  # then every case has them
        how = {"distribution": "uniform", "scale": 1.9, "shift": 0.05}
        shares = op.random(s, "channels", (*shape, heads, key_size), **how)
        arrays["g"] = arrays["g"][..., None] * shares
    return arrays | ({"g": None} if s["gates"] == "absent" else {})


def _unit(x: Array) -> Array:
    return x / np.sqrt(np.einsum("...i,...i", x, x))[..., None]


def _norms(op: Op, s: Settings, name: str, x: Array) -> Array:
    """The usual ones are at most 1, so that a kernel which skips the l2norm stays stable."""
    if s["keys"] != "random" and s["l2norm"] == "off":
        return np.float32(1)
    half = s["dtype"] == "float16"
    low, high = {
        "usual": (-0.75, 0),
        "large": (3, 5),
        "huge": (5, 6) if half else (19, 20),
        "tiny": (-9, -4) if half else (-45, -4),  # on both sides of every epsilon in use
    }[str(s["norms"])]
    how = {"distribution": "uniform", "scale": high - low, "shift": low}
    return np.exp2(op.random(s, f"norm of {name}", (*x.shape[:3], 1), **how))


def _mark(s: Settings, arrays: Arrays) -> None:
    """Sets the values that only some tokens or heads have."""
    g, (_, tokens, heads) = arrays["g"], arrays["g"].shape
    if s["gates"] in ("spike", "closed"):
        low = -300 if s["gates"] == "spike" else -np.inf
        g[0, 70 % tokens, 0] = g[-1, 128 % tokens, -1] = g[-1, -1 - tokens // 16, heads // 2] = low
    elif s["gates"] == "by-head":
        g *= np.resize(np.array([500, 1e-3, 30, 1], np.float32), heads)
    if s["beta"] == "once":
        arrays["beta"][:, 0], arrays["beta"][:, 1:] = 1, 0
    for i, name in enumerate(("q", "k", "v", "g", "beta")):
        if s["zeros"] in (name, "all"):
            # Counted over rows and heads too, so that a case of one token has some.
            x = arrays[name]
            x.reshape(np.prod(x.shape[:3]), -1)[i::7] = 0
