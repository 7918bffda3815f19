"""The gated delta rule's cases."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lastbit import cases
from lastbit._base.arrays import Array, numpy_dtype
from lastbit.checker._op import Op, with_nan
from lastbit.checker._ops.head_suite import HeadSuite
from lastbit.checker._trial import UPSTREAM, Arrays, Trial

from .readings import gate_for_kernel

_ODD_SIZES = ((96, 192), (128, 64), (24, 40), (16, 16), (1, 8), (8, 1), (256, 256))
_LENGTHS = (1, 2, 15, 16, 17, 32, 33, 63, 64, 65, 127, 128, 129, 256, 257)
_CROSSED = ((3, 1, 1), (1, 1, 3), (3, 1, 3), (1, 5, 1), (3, 5, 1), (3, 3, 3), (9, 2, 5), (2, 1, 33))
_HARD_LENGTH = 192
_FLAG = "use_qk_l2norm_in_kernel"


def _unit_rows(x: Array) -> Array:
    return x / np.sqrt((x * x).sum(-1, keepdims=True))


class Suite(HeadSuite):
    def __init__(self, op: Op, dtype: str) -> None:
        super().__init__(op, dtype)
        self.l2norm = op.tries("l2norm")
        self.with_state = op.tries("initial_state")

    def _dressed(self, case: Arrays) -> Arrays:
        """In the kernel's dtypes and conventions."""
        narrowed = {
            name: case[name].astype(np.float32).astype(numpy_dtype(self.dtype))
            for name in ("q", "k", "v", "beta")
        }
        case = case | narrowed
        case["g"] = gate_for_kernel(case["g"].astype(np.float32), self.op.declared["gate"])
        for name in ("initial_state", UPSTREAM + "final_state"):
            if case.get(name) is not None and self.op.declared["state_layout"] == "vk":
                case[name] = np.ascontiguousarray(case[name].swapaxes(2, 3))
        return case

    def _trial(self, name: str, family: str, case: Arrays, *features: str, **how: Any) -> Trial:
        return self.op.trial(name, family, self.dtype, self._dressed(case), *features, **how)

    def _heads(self, heads: int, key_heads: int | None = None) -> tuple[int, int]:
        return self.op.contract.heads or (heads, key_heads or heads)

    def _random(
        self,
        name: str,
        tokens: int = _HARD_LENGTH,
        *,
        batch: int = 1,
        heads: int = 2,
        key_heads: int | None = None,
        size: tuple[int, int] | None = None,
        norm: float = 1.0,
        **how: Any,
    ) -> Arrays:
        """q and k have exactly the given norm, so that a fault in the l2norm spoils few cases."""
        heads, key_heads = self._heads(heads, key_heads)
        key_size, value_size = size or self.sizes[0]
        how = {"with_state": self.with_state, "l2norm": self.l2norm} | how
        case = cases.gated_delta_rule(
            **how,
            batch=batch,
            tokens=tokens,
            heads=heads,
            key_heads=key_heads,
            key_size=key_size,
            value_size=value_size,
            dtype="float64",
            seed=self.op.seed(name),
        )
        # As in a model, a query leans toward its key. If q . k could cancel, so could a short
        # case's whole output, and its error would be a matter of luck.
        k = _unit_rows(case["k"])
        q = _unit_rows(_unit_rows(case["q"]) + 0.5 * k)
        norm = norm if case[_FLAG] else 1.0
        return case | {"q": norm * q, "k": norm * k}

    def _unit(
        self,
        k: Sequence[float] = (1, 0),
        v: Sequence[float] = (1, 0),
        *,
        q: float = 1,
        g: Sequence[float] = (0, 0),
        beta: Sequence[float] = (1, 1),
        lanes: tuple[int, int] = (0, 0),
        state: float | None = None,
        l2norm: bool = False,
        heads: tuple[int, int] = (2, 2),
    ) -> Arrays:
        """Two tokens, alike in every head, with q and k along one lane and v along another."""
        (value_heads, key_heads), (key_size, value_size) = self._heads(*heads), self.sizes[0]
        along_k, along_v = (
            np.eye(key_size)[lanes[0] % key_size],
            np.eye(value_size)[lanes[1] % value_size],
        )

        def tokens(values: Sequence[float], count: int) -> Array:
            return np.array(values, np.float64)[None, :, None].repeat(count, axis=2)

        held = np.tile(np.outer(along_k, along_v), (1, value_heads, 1, 1)).astype(np.float32)
        return {
            "q": tokens((q, q), key_heads)[..., None] * along_k,
            "k": tokens(k, key_heads)[..., None] * along_k,
            "v": tokens(v, value_heads)[..., None] * along_v,
            "g": tokens(g, value_heads),
            "beta": tokens(beta, value_heads),
            "initial_state": None if state is None else state * held,
            _FLAG: l2norm,
        }

    def _probes(self) -> Iterator[Trial]:
        unit = self._unit
        probes = {
            "write": unit(),
            "write-3": unit(v=(3, 0), q=0.5),
            "beta-half": unit(beta=(0.5, 0)),
            "beta-quarter": unit(v=(3, 0), beta=(0.25, 0)),
            "twice": unit((1, 1), (1, 1)),
            "twice-3": unit((1, 1), (1, 3)),
            "twice-half": unit((1, 1), (1, 3), beta=(1, 0.5)),
            "twice-quarter": unit((1, 1), (2, 1), beta=(1, 0.25)),
            "order": unit((1, 1), (1, 3), g=(0, -0.5), beta=(1, 0.5)),
            "order-2": unit((1, 1), (4, 1), g=(0, -1), beta=(1, 0.75)),
            "first-gate": unit(g=(-0.5, 0)),
            "lanes": unit(lanes=(0, 1)),
            "lanes-2": unit(lanes=(3, 2)),
            "read": unit((0, 0), (0, 0), state=1),
            "read-3": unit((0, 0), (0, 0), state=3, g=(-0.5, 0)),
            "read-lanes": unit((0, 0), (0, 0), state=1, lanes=(0, 1)),
            "read-lanes-2": unit((0, 0), (0, 0), state=1, lanes=(3, 2)),
            "short-key": unit((0.5, 0)),
            "short-key-2": unit((0.25, 0), q=2),
            "long-key": unit((4, 4), (1, 1), l2norm=True),
            "long-key-2": unit((2, 0), l2norm=True),
            "long-query": unit(q=4, l2norm=True),
            "long-query-2": unit(q=0.5, l2norm=True),
            "large": unit(v=(2**14 + 2**13, 0)),
            "large-2": unit(v=(2**15, 0)),
        }
        probes |= {f"gate{g}": unit(g=(0, g)) for g in (-0.5, -1, -2, -6, -24, -30)}
        for power in (8, 9, 10) if self.dtype == "float16" else (8, 9, 10, 20, 21, 50, 51):
            probes[f"tiny-key-{power}"] = unit((2.0**-power, 1), beta=(1, 0), l2norm=True)
        for name in "qk":
            case = probes[f"key-head-without-{name}"] = unit(heads=(4, 2))
            case[name][:, :, 1:] = 0
        for name, case in probes.items():
            if case[_FLAG]:  # a key of zero is left to a case of its own
                case["beta"][~case["k"].any((2, 3))] = 0
                case["k"][~case["k"].any((2, 3))] = case["q"][0, 0]
            yield self._trial(name, "probe", case)
        # A kernel that takes the log of g gives only NaN on true gates.
        for g in (0.5, 0.75):
            yield self._trial(f"positive-gate-{g}", "hint", unit(g=(1, g)))

    def _ordinary(self) -> Iterator[Trial]:
        shapes: dict[str, dict[str, Any]] = {"calm": {}, "calm-2": {"norm": 8}}
        shapes |= {f"length-{n}": {"tokens": n} for n in (_LENGTHS if self.whole else (1, 65))}
        for size in self.sizes[1:]:
            for n in (1, 70) if self.whole else (70,):
                shapes[f"size-{size[0]}x{size[1]}-length-{n}"] = {"tokens": n, "size": size}
        if self.whole:
            shapes |= {f"fresh-{n}": {"tokens": n, "with_state": False} for n in (1, 7, 64, 150)}
            shapes |= {f"raw-{n}": {"tokens": n, "l2norm": False} for n in (1, 70)}
            for b, t, h in _CROSSED:
                shapes[f"shape-{b}x{t}x{h}"] = {"tokens": t, "batch": b, "heads": h}
            for n in (1, 70):
                shapes[f"grouped-{n}"] = {"tokens": n, "batch": 2, "heads": 6, "key_heads": 2}
        for name, shape in shapes.items():
            yield self._trial(name, "ordinary", self._random(name, **shape))
        for size in _ODD_SIZES if self.whole and not self.op.contract.sizes else ():
            name = f"size-{size[0]}x{size[1]}"
            case = self._random(name, 20 if size[0] == 256 else 70, size=size)
            yield self._trial(name, "ordinary", case, "odd_sizes")

    def _hard(self) -> Iterator[Trial]:
        random, half = self._random, self.dtype == "float16"
        # exp overflows FP16 past 11 and FP32 past 88, and vanishes from FP32 past -104.
        for total in (14, 96, 112, 640):
            yield self._trial(f"decay-{total}", "decay", random(f"decay {total}", decay=total / 64))
        case = random("spike")
        case["g"][0, 70, 0], case["g"][0, 128, -1] = -300, -300
        yield self._trial("spike", "decay", case)

        for name, tokens, similarity, betas, decay in (
            ("equal-keys-32", 32, 1, (0.875, 0.875), 0),
            ("equal-keys", _HARD_LENGTH, 1, (1, 1), 0),
            ("near-keys", _HARD_LENGTH, 0.99, (0.9, 1), 1e-3),
            ("similar-keys", _HARD_LENGTH, 0.7, (0.5, 1), 0.02),
        ):
            case = random(name, tokens, similarity=similarity, beta_range=betas, decay=decay)
            yield self._trial(name, "parallel", case)
        case = random("opposed", similarity=0.99, beta_range=(0.8, 1), decay=1e-3)
        case["k"][:, 1::2] *= -1
        yield self._trial("opposed-keys", "parallel", case)
        yield self._trial("beta-to-2", "beta", random("beta", beta_range=(0, 2)), "beta_to_2")

        for name, power in (
            ("huge-values", 7 if half else 24),
            ("tiny-values", -4 if half else -30),
        ):
            yield self._trial(name, "range", random(name, magnitude=2.0**power))
        for name, power in (("huge-norms", 6 if half else 20), ("tiny-norms", -4 if half else -9)):
            yield self._trial(name, "range", random(name, norm=2.0**power))
        case = random("zeros")
        for i, name in enumerate(("q", "k", "v", "g", "beta")):
            case[name][:, i + 1 :: 7] = 0
        yield self._trial("zeros", "zeros", case)
        tokens = 2100 if self.whole else 300
        yield self._trial("slow", "long", random("slow", tokens, decay=1e-3, beta_range=(0, 0.1)))

        # With beta at 0 no product touches the state, so every class must keep it to FP32.
        if self.with_state:
            for name, tokens, decay in (
                ("hold", 130, 0),
                ("fade", 8, 0.3),
                ("slow-fade", 520, 2e-3),
            ):
                case = random(name, tokens, decay=decay, beta_range=(0, 0))
                yield self._trial(name, "idle", case)

        inputs = self._dressed(random("nan", 5))
        for name in ("v", "g", "beta", "initial_state"):
            if (x := inputs[name]) is not None:
                spoiled = inputs | {name: with_nan(x, (0,) * x.ndim)}
                yield self.op.trial(f"nan-in-{name}", "nan", self.dtype, spoiled, "nan")

    def _relations(self) -> Iterator[Trial]:
        op = self.op
        plain = self._trial(
            "plain", "ordinary", self._random("plain", 100, batch=self.batch, heads=3)
        )
        yield plain
        yield from op.shared_relatives(plain)
        yield op.relative(plain, "strides-swapped", "strides", "strides", layout="swapped")
        if not op.contract.heads:
            yield op.relative(plain, "head-alone", "heads", region={"h": (1, 2)})
        for cuts in ((1, 2, 63, 64, 65), (37,)):
            yield op.relative(plain, f"split-{cuts[0]}", "split", "initial_state", cuts=cuts)
        stateless = plain.inputs | {"output_final_state": False}
        yield op.relative(plain, "no-final-state", "flag", inputs=stateless)

        future = self._dressed(self._random("future", 100, batch=self.batch, heads=3, magnitude=16))
        changed = plain.inputs | {
            name: np.concatenate([plain.inputs[name][:, :37], future[name][:, 37:]], axis=1)
            for name in ("q", "k", "v", "g", "beta")
        }
        yield op.relative(plain, "other-future", "causal", inputs=changed, region={"t": (0, 37)})

    def _states(self, name: str, count: int, like: Arrays) -> Array:
        shape = (count, like["v"].shape[2], *self.sizes[0])
        return self.op.random(name, shape, scale=0.25)

    def _packed(self, name: str, lengths: Sequence[int], with_state: bool) -> Arrays:
        case = self._random(name, sum(lengths), with_state=False)
        case["initial_state"] = self._states(name, len(lengths), case) if with_state else None
        return case | {"cu_seqlens": np.cumsum([0, *lengths]).astype(np.int32)}

    def _forms(self) -> Iterator[Trial]:
        for scale in (0.5, 0.03125):
            yield self._trial(
                f"scale-{scale}", "scale", self._random("scale", 20) | {"scale": scale}
            )
        if self.op.contract.max_tokens or self.op.contract.token_multiple:
            lengths: Sequence[int] = () if self.op.contract.token_multiple else (1,)
        else:
            lengths = (1, 3)
            yield self._trial("packed-pair", "packed", self._packed("pair", (1, 1), False))
            yield self._trial("packed", "packed", self._packed("packed", (3, 64, 1, 70, 20), False))
            yield self._trial(
                "packed-states", "packed", self._packed("states", (65, 1, 63, 7), True)
            )
        for tokens in lengths:
            case = self._random("pool", tokens, batch=4, decay=0.3, beta_range=(0.5, 1))
            case["initial_state"] = self._states("pool", 7, case)
            case |= {"state_indices": np.array([4, -1, 1, 2], np.int32), "inplace_state": True}
            yield self._trial(f"pool-{tokens}", "pool", case)

    def _gradients(self) -> Iterator[Trial]:
        def trial(name: str, case: Arrays, *features: str, size: float = 1.0) -> Trial:
            upstream = self.op.random(name, case["v"].shape, dtype=self.dtype, scale=size)
            return self._trial(name, "gradient", case | {UPSTREAM + "out": upstream}, *features)

        # The oracle's gradients are of the standard form, which only these two conventions keep.
        if not dict(self.op.contract.conventions).keys() <= {"scale", "state_layout"}:
            return
        random = self._random
        yield trial("gradient", random("gradient", 80, batch=self.batch, norm=8))
        if not self.whole:
            return
        yield trial("gradient-raw", random("raw", 33, with_state=False, l2norm=False))
        yield trial("gradient-similar-keys", random("similar", 70, similarity=0.7))
        yield trial("gradient-grouped", random("grouped", 20, heads=6, key_heads=2))
        if self.dtype != "float16":  # as under a mean loss
            yield trial("gradient-tiny", random("tiny", 20), size=2.0**-17)
        if not (self.op.contract.max_tokens or self.op.contract.token_multiple):
            yield trial("gradient-packed", self._packed("gradient", (5, 66), self.with_state))
        # Autograd through many a sound forward pass gives NaN here, so only a claim is held to it.
        if self.op.requires("gradients"):
            yield trial("gradient-decay", random("decay", 80, decay=2))
        case = random("state", 70)
        case[UPSTREAM + "final_state"] = self._states("upstream", 1, case)
        yield trial("gradient-of-state", case, "state_gradients")
        case = random("sum", 20)
        case[UPSTREAM + "out"] = np.ones(case["v"].shape, numpy_dtype(self.dtype))
        dense = self._trial("gradient-of-ones", "gradient", case)
        yield dense
        yield self.op.relative(dense, "gradient-of-sum", "gradient", layout="broadcast")
