"""RoPE's cases."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lastbit import cases
from lastbit._base.arrays import numpy_dtype
from lastbit.checker._op import Op, with_nan
from lastbit.checker._ops.head_suite import HeadSuite
from lastbit.checker._trial import UPSTREAM, Arrays, Trial

from .readings import HALF_WIDTH_TABLES, members

_ODD_SIZES = (2, 8, 80, 96, 256)
# Under half a head, or a kernel that has no partial form could take them for half-width tables.
_PARTIAL_SIZES = ((64, 16), (256, 64), (96, 24))
_LENGTHS = (1, 2, 15, 16, 17, 64, 65, 128, 256, 257, 512, 1030, 2048, 4100)
# rows, tokens, heads of q, heads of k
_CROSSED = (
    (3, 1, 1, 1),
    (1, 1, 4, 2),
    (3, 1, 4, 2),
    (1, 5, 1, 1),
    (3, 5, 1, 1),
    (3, 3, 3, 3),
    (2, 7, 5, 1),
    (5, 2, 36, 12),
)


class Suite(HeadSuite):
    def __init__(self, op: Op, dtype: str) -> None:
        super().__init__(op, dtype)
        self.partial_sizes = () if op.contract.sizes else _PARTIAL_SIZES
        self.head_axis = 1 if op.declared["layout"] == "bhsd" else 2

    def _trial(self, name: str, family: str, case: Arrays, *features: str, **how: Any) -> Trial:
        return self.op.trial(name, family, self.dtype, case, *features, **how)

    def _random(
        self,
        name: str,
        tokens: int = 40,
        *,
        heads: tuple[int, int] = (4, 2),
        size: tuple[int, int] | None = None,
        **how: Any,
    ) -> Arrays:
        table, pairing = self.op.declared["table"], self.op.declared["pairing"]
        doubled = table == "even" or (table, pairing) == ("lane", "adjacent")
        angles = "pairs" if table in HALF_WIDTH_TABLES else "doubled" if doubled else "halves"
        heads, size = self.op.contract.heads or heads, size or self.sizes[0]
        how = {"batch": self.batch, "angles": angles, "unsqueeze_dim": self.head_axis, **how}
        case = cases.rope(
            **how,
            tokens=tokens,
            heads=heads[0],
            key_heads=heads[1],
            head_size=size[0],
            rotary_size=size[1],
            dtype=self.dtype,
            seed=self.op.seed(name),
        )
        return {name: np.ascontiguousarray(case[name]) for name in ("q", "k", "cos", "sin")}

    def _unit(self, cos: float, sin: float, size: tuple[int, int] | None = None) -> Arrays:
        """Token i is the i-th unit vector, and every angle is the same."""
        size = size or self.sizes[0]
        case = self._random("unit", size[0], batch=1, size=size)
        case["cos"][...], case["sin"][...] = cos, sin
        for name in "qk":
            np.moveaxis(case[name], self.head_axis, 1)[...] = np.eye(size[0])
        return case

    def _probes(self) -> Iterator[Trial]:
        for name, cos, sin in (
            ("quarter-turn", 0, 1),
            ("quarter-turn-back", 0, -0.5),
            ("no-turn", 1, 0),
            ("half-turn", -0.5, 0),
            ("slant", 0.5, 0.75),
            ("slant-2", -0.75, 0.25),
        ):
            yield self._trial(name, "probe", self._unit(cos, sin))
        for name in ("entries", "entries-2"):  # each lane shows the table entry that it takes
            case = self._random(name, 1, batch=1)
            case["q"][...], case["k"][...], case["sin"][...] = 1, 1, 0
            yield self._trial(name, "probe", case)

    def _ordinary(self) -> Iterator[Trial]:
        shapes: dict[str, dict[str, Any]] = {"calm": {}, "calm-2": {}}
        for n in _LENGTHS if self.whole else (1, 65):
            shapes[f"length-{n}"] = {
                "tokens": n,
                "batch": 1,
                "heads": (2, 1) if n < 300 else (1, 1),
            }
        shapes |= {f"size-{size[0]}x{size[1]}": {"size": size} for size in self.sizes[1:]}
        if self.whole:
            for b, t, *heads in _CROSSED:
                shapes[f"shape-{b}x{t}x{heads[0]}"] = {"tokens": t, "batch": b, "heads": heads}
            for n in (1, 9):
                shapes[f"shared-tables-{n}"] = {"tokens": n, "batch": 3, "table_batch": 1}
        for name, shape in shapes.items():
            yield self._trial(name, "ordinary", self._random(name, **shape))
        for n in _ODD_SIZES if self.whole and not self.op.contract.sizes else ():
            case = self._random(f"size {n}", 9, size=(n, n))
            yield self._trial(f"size-{n}", "ordinary", case, "odd_sizes")

    def _hard(self) -> Iterator[Trial]:
        random, half = self._random, self.dtype == "float16"
        for name, power in (("huge", 12 if half else 100), ("tiny", -10 if half else -90)):
            yield self._trial(f"{name}-values", "range", random(name, magnitude=2.0**power))
        case = random("gain")
        case |= {name: (case[name] * 1.375).astype(case[name].dtype) for name in ("cos", "sin")}
        yield self._trial("scaled-tables", "gain", case)
        case = random("rounding")
        case["sin"][...] = 0
        for name in "qk":
            case[name][..., ::5] *= 0  # zeros of both signs
            case[name][..., 1::25] *= 2.0 ** (-14 if half else -126)  # subnormals
        yield self._trial("one-product", "rounding", case)

        case = random("nan", 3)
        for name in ("q", "k", "cos"):
            spoiled = case | {name: with_nan(case[name], (0, 0, ...))}
            yield self._trial(f"nan-in-{name}", "nan", spoiled, "nan")
        if self.dtype != "float32":
            case = random("wide tables", table_dtype="float32")
            yield self._trial("float32-tables", "wide tables", case, "float32_tables")
            case = case | {"cos": with_nan(case["cos"], (0, 0))}
            yield self._trial("nan-in-float32-cos", "nan", case, "float32_tables", "nan")

    def _relations(self) -> Iterator[Trial]:
        op = self.op
        plain = self._trial("plain", "ordinary", self._random("plain"))
        yield plain
        yield from op.shared_relatives(plain)
        yield op.relative(plain, "model-layout", "strides", "model_layout", layout="swapped")
        if not op.contract.heads:
            yield op.relative(plain, "head-alone", "heads", region={"h": (3, 4), "g": (1, 2)})

    def _forms(self) -> Iterator[Trial]:
        for size in self.partial_sizes[:1]:
            yield self._trial("partial-unit", "partial", self._unit(0, 1, size), "partial_width")
        for size in self.partial_sizes:
            case = self._random("partial", 9, size=size)
            odd = ["odd_sizes"] * (size != _PARTIAL_SIZES[0])
            yield self._trial(
                f"partial-{size[1]}-of-{size[0]}", "partial", case, "partial_width", *odd
            )
        if self.op.declared["table"] == "lane":
            case = self._random("lanes", 9, angles="lanes")
            yield self._trial("lane-angles", "lanes", case, "lane_angles")
            first, second = members(self.sizes[0][1], self.op.declared["pairing"] == "adjacent")
            tied = {name: case[name].copy() for name in ("cos", "sin")}
            for table in tied.values():
                table[..., second] = table[..., first]
            yield self._trial("lane-angles-tied", "lanes", case | tied, "lane_angles")
        if self.head_axis == 1 and not self.op.contract.heads:
            # With as many tokens as heads, a kernel that ignores the keyword cannot raise.
            for tokens in (3, 9):
                case = self._random("axis", tokens, heads=(3, 3), unsqueeze_dim=2)
                yield self._trial(f"unsqueeze-{tokens}", "axis", case | {"unsqueeze_dim": 2})

    def _gradients(self) -> Iterator[Trial]:
        def trial(name: str, *features: str, scale: float = 1.0, **how: Any) -> Trial:
            case = self._random(name, 9, **how)
            for x in "qk":
                upstream = self.op.random(name + x, case[x].shape, dtype=self.dtype, scale=scale)
                case[f"{UPSTREAM}{x}_out"] = upstream
            return self._trial(name, "gradient", case, *features)

        plain = trial("gradient")
        yield plain
        if not self.whole:
            return
        yield self.op.relative(
            plain, "gradient-model-layout", "gradient", "model_layout", layout="swapped"
        )
        if self.dtype != "float16":  # as under a mean loss
            yield trial("gradient-tiny", scale=2.0**-17)
        if self.op.declared["table"] == "lane":
            yield trial("gradient-lane-angles", "lane_angles", angles="lanes")
        for size in self.partial_sizes[:1]:
            yield trial("gradient-partial", "partial_width", size=size)
        ones = {
            f"{UPSTREAM}{x}_out": np.ones_like(plain.inputs[x], numpy_dtype(self.dtype))
            for x in "qk"
        }
        dense = self._trial("gradient-of-ones", "gradient", plain.inputs | ones)
        yield dense
        yield self.op.relative(dense, "gradient-of-sum", "gradient", layout="broadcast")
