"""How two arrays differ: in bits, in ULPs and in norm."""

from dataclasses import dataclass, field
from html import escape
from typing import NamedTuple

from lastbit import _core

from .arrays import Array, dtype_name, to_cpu
from .tabular import as_html

ULP_BUCKETS = ("0", "1", "2", *(f"{2**i + 1}-{2 ** (i + 1)}" for i in range(1, 9)), ">512")


class Difference(NamedTuple):
    """One differing element. `ulps` is infinite when just one side is NaN."""

    position: tuple[int, ...]
    actual: float
    expected: float
    ulps: float


@dataclass(frozen=True, repr=False)
class Comparison:
    """The result of `compare`. It is true when all bits are equal.

    Attributes:
        dtype: The dtype whose bits and ULPs are counted.
        count, differing: The number of elements, and of those whose bits differ.
        nan_mismatches: Those where just one side is NaN.
        zero_sign_mismatches: Those where one side is -0 and the other +0.
        max_ulps: The largest distance, in units in the last place.
        histogram: The elements at a distance of 0, 1, 2, 3-4, 5-8, ..., 257-512 ULPs, and the rest.
        max_abs_error, max_rel_error: The largest errors. The second leaves out expected zeros.
        rel_l2_error: |actual - expected| / |expected|, over the whole array.
        first, worst: The first element that differs, in row-major order, and the first with
            `max_ulps`. None if all are equal.
        summary: All of this in a few lines, which is also how it prints.
    """

    dtype: str
    count: int
    differing: int
    nan_mismatches: int
    zero_sign_mismatches: int
    max_ulps: float
    histogram: tuple[int, ...]
    max_abs_error: float
    max_rel_error: float
    rel_l2_error: float
    first: Difference | None
    worst: Difference | None
    summary: str = field(compare=False)

    @property
    def equal(self) -> bool:
        return self.differing == 0

    @property
    def differing_share(self) -> float:
        return self.differing / self.count if self.count else 0.0

    def __bool__(self) -> bool:
        return self.equal

    def __repr__(self) -> str:
        return self.summary

    def _repr_html_(self) -> str:
        """In a notebook: the summary, and the histogram if anything differs."""
        rows = [
            {"ULPs apart": name, "elements": count, "share": count / self.count}
            for name, count in zip(ULP_BUCKETS, self.histogram, strict=True)
            if count
        ]
        return f"<pre>{escape(self.summary)}</pre>" + ("" if self.equal else as_html(rows))


def compare(actual: Array, expected: Array) -> Comparison:
    """Compares two float arrays of one shape, of any kind and on any device.

    Bits and ULPs are those of `actual`'s dtype, to which `expected` is first rounded once; the
    error norms use `expected` as it is. So against an FP64 oracle, "equal" means correctly rounded.
    Any NaN equals any NaN, and -0 differs from +0 by 0 ULPs. A NaN or an infinity that is not
    matched by its like makes every norm infinite.
    """
    fields = _core.compare(to_cpu(actual), to_cpu(expected))
    for name in ("first", "worst"):
        fields[name] = fields[name] and Difference(*fields[name])
    return Comparison(**fields)


def assert_bit_equal(actual: Array, expected: Array, *, name: str = "") -> None:
    """Raises an AssertionError that says where and by how much, unless dtypes and bits are equal.

    Tuples, such as (out, state), are compared member by member.
    """
    __tracebackhide__ = True
    prefix = f"{name}: " if name else ""
    if isinstance(actual, tuple | list) and isinstance(expected, tuple | list):
        if len(actual) != len(expected):
            raise AssertionError(f"{prefix}got {len(actual)} results, expected {len(expected)}")
        for i, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
            if (got is None) != (wanted is None):
                raise AssertionError(f"{name or 'result'}[{i}]: only one side is None")
            if got is not None:
                assert_bit_equal(got, wanted, name=f"{name or 'result'}[{i}]")
        return
    shapes = [list(x.shape) for x in (actual, expected) if hasattr(x, "shape")]
    if len(shapes) == 2 and shapes[0] != shapes[1]:
        raise AssertionError(f"{prefix}shapes differ: got {shapes[0]}, expected {shapes[1]}")
    comparison = compare(actual, expected)
    if comparison.dtype != (wanted := dtype_name(expected.dtype)):
        raise AssertionError(f"{prefix}dtypes differ: got {comparison.dtype}, expected {wanted}")
    if not comparison.equal:
        raise AssertionError(f"{prefix}{comparison}")
