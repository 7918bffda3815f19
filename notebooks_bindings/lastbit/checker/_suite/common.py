"""The factors that several ops have."""

from collections.abc import Iterable, Sequence

from .factors import Blame, Choice, Level, Size

ROWS = Blame("indexing", "rows")
HEADS = Blame("indexing", "heads")
STRIDES = Blame("indexing", "strides")
LONG_SEQUENCE = Blame("indexing", "long sequence")
VALUE_RANGE = Blame("exponent range", "value range")
PARALLEL_KEYS = Blame("unstable inverse", "parallel keys")
NAN_LOST = Blame("rounding", "NaN lost")

MIXED_LAYOUTS = {"mixed": ("dense", "sliced"), "varied": ("sliced", "swapped", "dense")}
"""The inputs take these in turn, so that one indexed with another's strides shows."""

_STRIDES_SHOW = "strides do not matter"


def dtypes(names: Sequence[str]) -> Choice:
    blame = Blame("interface", "dtype")
    return Choice("dtype", tuple(Level(name, f"with {name} inputs", blame) for name in names))


def rows(batches: bool, phrase: str = "{} rows", more: tuple[int, ...] = ()) -> Size:
    ladder = (1, 2, 3, 4, 5, 8, 9, 17, 32, 64, *more)
    usual = 2 if batches else 1
    return Size("rows", phrase, usual, ladder, (1, 5, 64), ROWS, shows="rows independent")


def heads(only: tuple[int, int] | None) -> Size:
    if only:
        return Size("heads", "{} heads", only[0], (), (), HEADS, least=only[0])
    ladder = (1, 2, 3, 4, 5, 6, 8, 12, 16, 17, 32, 33, 48, 64, 128)
    return Size("heads", "{} heads", 4, ladder, (1, 6, 128), HEADS, shows="heads independent")


def size_level(
    size: tuple[int, int], text: str, blame: Blame, *features: str, crossed: bool = True
) -> Level:
    """`text` has a place for each of the two numbers."""
    return Level(f"{size[0]}x{size[1]}", text.format(*size), blame, features, crossed)


def rotary_size(size: tuple[int, int], *features: str, crossed: bool = True) -> Level:
    """A head size and a rotary width."""
    text, blame = "at a head size of {}", Blame("indexing", "head size")
    if size[0] != size[1]:
        text, blame = "when a head of {} turns only {} lanes", Blame("convention", "rotary width")
    return size_level(size, text, blame, *features, crossed=crossed)


def strided(layout: str, text: str, feature: str = "strides", *, crossed: bool = True) -> Level:
    return Level(layout, f"with {text}", STRIDES, (feature,), crossed, shows=_STRIDES_SHOW)


def layouts(*more: Level, far: bool = True) -> Choice:
    levels = [
        Level("dense"),
        *more,
        strided("sliced", "inputs that are slices of wider buffers"),
        strided("gapped", "inputs that are slices along their outer axes, as of a fused buffer"),
        strided("offset", "contiguous inputs at an odd offset in their storage", crossed=False),
        strided("spaced", "a last axis of stride 2", crossed=False),
        strided("columns", "the last two axes swapped in memory"),
        *(strided(name, "inputs whose strides differ from one another") for name in MIXED_LAYOUTS),
    ]
    if far:
        text, blame = (
            "in rows or slots that lie past 2^31 elements",
            Blame("indexing", "32-bit offsets"),
        )
        levels.append(Level("far", text, blame, ("large_offsets",), False, shows="64-bit offsets"))
    return Choice("layout", tuple(levels))


def nans(inputs: Iterable[str]) -> Choice:
    """A NaN would hide every other property of a case, so these are not crossed."""
    levels = (Level(name, f"with a NaN in {name}", NAN_LOST, ("nan",), False) for name in inputs)
    return Choice("nan", (Level("none"), *levels), hard=True)


def backward(*more: Level) -> tuple[Choice, Choice]:
    """Whether there is a backward pass, and the gradient that it starts from."""
    needs = {"backward": "yes"}
    tiny = "with a gradient as small as a mean loss gives"
    broadcast = Blame("backward", "broadcast gradient")
    upstream = (
        Level("random"),
        Level("tiny", tiny, None, ("gradients",), False, needs),
        Level(
            "sum",
            "with a gradient of stride 0, as from a sum",
            broadcast,
            ("gradients",),
            False,
            needs,
        ),
        *more,
    )
    passes = (Level("no"), Level("yes", "in the backward pass", features=("gradients",)))
    return Choice("backward", passes), Choice("upstream", upstream)
