"""The triangular inverse's factors, and its matrices for any settings of them."""

from collections.abc import Iterator

import numpy as np

from lastbit import cases
from lastbit._base.arrays import Array, numpy_dtype
from lastbit.checker._op import Op, with_nan
from lastbit.checker._suite import common
from lastbit.checker._suite.factors import Blame, Choice, Factor, Level, Settings, size_of

_SIZES = (64, 32, 16)
_ODD_SIZES = (48, 128, 1, 2, 3, 8, 17, 33, 63, 65)
# The cosine between two keys, and the range of beta.
_KEYS = {
    "equal": (1, (0.875, 0.875)),
    "near": (0.99, (0.9, 1)),
    "similar": (0.7, (0.5, 1)),
    "opposed": (0.99, (0.8, 1)),
    "beta-to-2": (0.5, (0, 2)),
    "decayed": (0.7, (0, 1)),
}


def factors(op: Op) -> Iterator[Factor]:
    def size(n: int, *features: str, crossed: bool = True) -> Level:
        return Level(str(n), f"at n = {n}", Blame("indexing", "matrix size"), features, crossed)

    yield common.dtypes(op.contract.dtypes)
    sizes = [size(n) for n in [n for n, _ in op.contract.sizes] or _SIZES]
    if not op.contract.sizes:
        sizes += [size(n, "odd_sizes", crossed=i < 2) for i, n in enumerate(_ODD_SIZES)]
    yield Choice("size", tuple(sizes))
    yield common.rows(op.tries("batches"), "{} matrices", more=(128, 257, 1025))
    blame, features = Blame("indexing", "batch axes"), ("batches", "batch_axes")
    yield Choice("axes", (Level("1"), Level("2", "with two leading axes", blame, features)))
    text, blame = "with values on and above the diagonal", Blame("convention", "unmasked")
    yield Choice("upper", (Level("zero"), Level("random", text, blame, ("unmasked",))))
    yield common.layouts()
    entries = (
        Level("usual"),
        Level("equal", "on the matrices of equal keys", common.PARALLEL_KEYS),
        Level("near", "on the matrices of near-parallel keys", common.PARALLEL_KEYS),
        Level("similar", "on those of keys with a cosine of 0.7", common.PARALLEL_KEYS),
        Level("opposed", "on those of keys of alternating sign", common.PARALLEL_KEYS),
        Level("beta-to-2", "with beta up to 2", common.PARALLEL_KEYS),
        Level("ones", "when every entry is 1", common.PARALLEL_KEYS),
        Level("decayed", "when entries fall off steeply from the diagonal", common.VALUE_RANGE),
        Level("large", "when the first column is large", common.VALUE_RANGE),
        Level("sparse", "when some rows and columns are 0", Blame("formula", "zero inputs")),
    )
    yield Choice("entries", entries, hard=True)
    yield common.nans(["l"])


def allows(s: Settings) -> bool:
    return s["nan"] == "none" or size_of(s)[0] > 1


def matrices(op: Op, s: Settings) -> Array:
    n, entries = size_of(s)[0], s["entries"]
    leading = (int(s["rows"]), 3) if s["axes"] == "2" else (int(s["rows"]),)
    similarity, betas = _KEYS.get(str(entries), (0, (0, 1)))
    l = cases.tri_inverse(
        count=int(np.prod(leading)),
        size=n,
        similarity=similarity,
        beta_range=betas,
        key_size=64,
        seed=op.seed(s),
    )["l"]
    steps = np.abs(np.subtract.outer(np.arange(n), np.arange(n)))
    if entries == "opposed":
        l[:, steps % 2 == 1] *= -1
    elif entries == "ones":
        l = np.tril(np.ones_like(l), -1)
    elif entries == "decayed":
        l = np.ldexp(l, -3 * steps)
    elif entries == "large":
        l[:, :, 0] *= 256  # the first column only, so that nothing grows
    elif entries == "sparse":
        l[:, 1::3] = l[:, :, 2::5] = 0
    if s["upper"] == "random":
        l += np.triu(op.random(s, "upper", l.shape))
    l = (l if op.declared["sign"] == "plus" else 0 - l).astype(numpy_dtype(s["dtype"]))
    if s["nan"] == "l":
        l = with_nan(l, (0, -1, 0))
    return l.reshape(*leading, n, n)
