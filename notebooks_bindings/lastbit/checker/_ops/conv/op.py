"""The causal convolution, as the checker sees it."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from lastbit._base.arrays import Array
from lastbit._base.profiles import parity_unwarned
from lastbit._ops.conv.call import causal_conv1d, causal_conv1d_update
from lastbit._ops.conv.spec import CONV
from lastbit.checker._op import SHARED_FEATURES, COutput, Need, named
from lastbit.checker._ops import simple
from lastbit.checker._ops.simple import SimpleOp, is_float, widened
from lastbit.checker._readings import Alternative, Open, Reading
from lastbit.checker._suite import common
from lastbit.checker._suite.factors import Blame, Choice, Factor, Level, Settings
from lastbit.checker._trial import Arrays, Outcome, Trial

_SHORT = (1, 2, 3, 5)
"""The lengths with which a packed row begins. Most are shorter than the filter."""
_SPARE_SLOTS = 3

# entry, value, kind, name, text
_SLIPS = (
    ("activation", "silu", "convention", "activation", "SiLU follows the convolution"),
    ("activation", "none", "convention", "activation", "No activation follows the convolution"),
    ("taps", "reversed", "formula", "taps reversed", "The first tap meets the current token"),
    ("bias", "late", "formula", "bias order", "The bias is added after the activation"),
    ("packing", "ignored", "carry", "packing", "A sequence sees the end of the one before it"),
    ("history", "unread", "carry", "state ignored", "Zeros stand in for the state's inputs"),
    ("kept", "old", "carry", "state not updated", "The state is left as it was"),
    ("kept", "outputs", "carry", "state contents", "The state keeps outputs, not inputs"),
    ("kept", "new", "carry", "short sequence", "A short call drops the old part of the state"),
)


class CausalConv1d(SimpleOp):
    spec = CONV
    c_outputs = (COutput("out", "x"),)
    outputs = ("out",)
    positional = ("x", "weight")
    read_only = ("weight", "bias", "cu_seqlens", "state_indices")
    letters: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(("x", "out"), "b-t"),
        **dict.fromkeys(("state", "final_state"), "b--"),
        "weight": "--",
        "bias": "-",
    }
    nouns: ClassVar[Mapping[str, str]] = {"-": "channel"}
    limits = ("sizes",)
    causal = True
    standard: ClassVar[Reading] = {"activation": "silu", "state_length": "W", "padding_slot": -1}
    conventions: ClassVar[Mapping[str, tuple[object, ...] | Open]] = {
        "activation": ("silu", "none"),
        "state_length": ("W", "W-1"),
        "padding_slot": (-1, 0),
    }
    shown_with: ClassVar[Mapping[str, str]] = {
        "state_length": "state",
        "padding_slot": "state_pool",
    }
    keywords: ClassVar[Mapping[str, str]] = {
        "bias": "bias",
        "state": "state",
        "packing": "cu_seqlens",
        "state_pool": "state_indices",
    }
    features: ClassVar[Mapping[str, Need]] = {
        **dict.fromkeys(keywords, Need.OPTIONAL),
        "model_layout": Need.REQUIRED,
        "other_widths": Need.PIECEMEAL,
        **SHARED_FEATURES,
    }
    recipes: ClassVar[Mapping[str, str]] = {"hf-hopper": "those of lastbit.causal_conv1d"}
    eager_recipes = ("hf-hopper",)
    suspects: ClassVar[Mapping[str, tuple[str, ...]]] = {
        name: (name,) for name in ("x", "weight", "bias", "state", "out")
    }
    extras: ClassVar[tuple[Settings, ...]] = tuple(
        {"history": history, "tokens": n} for history in ("state", "pool") for n in (1, 2, 3, 4)
    )

    def factors(self) -> Iterator[Factor]:
        yield common.dtypes(self.contract.dtypes)
        yield simple.sizes(self, "with {} channels", (64, 256), (100, 1, 3, 1027, 8192))
        yield common.rows(self.tries("batches"))
        yield simple.tokens()
        blame = Blame("indexing", "filter width")
        others = (Level(n, f"with {n} taps", blame, ("other_widths",), n == "2") for n in "2318")
        yield Choice("taps", (Level("4"), *others))
        with_bias = Level("yes", "with a bias", Blame("formula", "bias term"), ("bias",))
        yield Choice("bias", (Level("no"), with_bias))
        blame = Blame("indexing", "state pool")
        history = (
            Level("none"),
            Level("state", "with a state", Blame("carry", "state"), ("state",)),
            Level("pool", "with a pool of states", blame, ("state", "state_pool")),
        )
        yield Choice("history", history)
        blame, alone = Blame("carry", "packing"), {"rows": 1}
        shows = "packed equals separate"
        packed = Level("yes", "on packed sequences", blame, ("packing",), True, alone, shows)
        yield Choice("packed", (Level("no"), packed))
        layouts = common.layouts()
        text = "x as [B, T, C] in memory, as HF passes it"
        as_hf = common.strided("transposed", text, "model_layout")
        yield Choice(layouts.name, (*layouts.levels, as_hf))
        yield from simple.hard_values(["x"])

    def allows(self, s: Settings) -> bool:
        conflicts = (
            s["packed"] == "yes" and s["rows"] != 1,
            s["history"] != "none" and s["taps"] == "1",
            s["layout"] == "far" and (s["packed"], s["history"], s["bias"]) != ("no", "none", "no"),
        )
        return super().allows(s) and not any(conflicts)

    def cost(self, s: Settings) -> float:
        return int(s["rows"]) * (int(s["tokens"]) + 8) * int(s["size"]) / 128

    def draw(self, s: Settings) -> Arrays:
        rows, channels, tokens, taps = (int(s[n]) for n in ("rows", "size", "tokens", "taps"))
        random = partial(self.random, s, dtype=s["dtype"])
        case = {"x": random("x", (rows, channels, tokens))}
        case["weight"] = random("weight", (channels, taps), scale=0.5)
        if s["bias"] == "yes":
            case["bias"] = random("bias", (channels,))
        if s["packed"] == "yes":
            inner = [n for n in (*np.cumsum(_SHORT), tokens - 2) if 0 < n < tokens]
            case["cu_seqlens"] = np.array(sorted({0, *inner, tokens}), np.int32)
            rows = len(case["cu_seqlens"]) - 1
        if s["history"] == "pool":
            # The slots come in falling order, and the second sequence is padding.
            case["state_indices"] = np.arange(rows, 0, -1, dtype=np.int32)
            case["state_indices"][1:2] = self.declared["padding_slot"]
            rows += _SPARE_SLOTS
        if s["history"] != "none":
            length = taps - (self.declared["state_length"] == "W-1")
            case["state"] = random("state", (rows, channels, length))
        return case

    def reach(self, trial: Trial) -> dict[str, int]:
        return dict(zip(("rows", "channels", "tokens"), trial.inputs["x"].shape, strict=True))

    def extent(self, inputs: Arrays, letter: str) -> int:
        return len(inputs["x"]) if letter == "b" else super().extent(inputs, letter)

    def adopt(self, inputs: Arrays) -> tuple[Arrays, str]:
        activation = inputs.get("activation", self.declared["activation"]) or "none"
        if activation != self.declared["activation"]:
            raise ValueError(f"activation: got {activation!r}, wanted the declared one")
        indices = ("cu_seqlens", "state_indices")
        arrays = {n: np.asarray(inputs[n]) for n in indices if inputs.get(n) is not None}
        return super().adopt({n: x for n, x in inputs.items() if n != "activation"} | arrays)

    def shrinkable(self, trial: Trial) -> str:
        return "" if {"cu_seqlens", "state_indices"} & trial.inputs.keys() else "bt"

    def layout_of(self, trial: Trial, name: str) -> str:
        if trial.layout == "transposed":
            return "columns" if name == "x" else "dense"
        return super().layout_of(trial, name)

    def writes(self, trial: Trial) -> tuple[str, ...]:
        return ("state",)

    def invoke(self, fn: Callable[..., Any], arguments: Arrays, trial: Trial) -> Arrays:
        """A state is updated in place, unless the kernel returns the new one too."""
        returned = self.returned(fn, arguments)
        if "state" not in arguments:
            return {"out": returned}
        several = isinstance(returned, tuple | list)
        return named(
            returned if several else (returned, arguments["state"]), ("out", "final_state")
        )

    def _sequences(self, inputs: Arrays, reading: Reading) -> Iterator[tuple[Any, int | None]]:
        """Where each sequence is in x, and its slot in the state; None if it is padding."""
        spans = [np.s_[i : i + 1] for i in range(len(inputs["x"]))]
        places: list[Any] = list(spans)
        if "cu_seqlens" in inputs and "packing" not in reading:
            places = [np.s_[:, :, start:stop] for start, stop in pairwise(inputs["cu_seqlens"])]
        slots = inputs.get("state_indices", range(len(places)))
        for place, slot in zip(places, slots, strict=False):
            padding = "state_indices" in inputs and slot in (-1, reading["padding_slot"])
            yield place, None if padding else int(slot)

    def tidy(self, trial: Trial, results: Arrays) -> Arrays:
        if np.shape(results.get("out", ())) == trial.inputs["x"].shape:
            for place, slot in self._sequences(trial.inputs, self.declared):
                if slot is None:
                    results["out"][place] = 0
        return results

    def _each_sequence(
        self, inputs: Arrays, reading: Reading, convolve: Callable[..., Array], dtype: Any
    ) -> Arrays:
        """`convolve(x, weight, bias, activation, state=)` leaves its state as it is."""
        x, bias, state = inputs["x"], inputs.get("bias"), inputs.get("state")
        weight = inputs["weight"][:, ::-1] if "taps" in reading else inputs["weight"]
        activation = None if reading["activation"] == "none" else "silu"
        results = {"out": np.zeros(x.shape, dtype)}
        if state is not None:
            results["final_state"] = state.astype(dtype)
        for place, slot in self._sequences(inputs, reading):
            if slot is None or not x[place].size:
                continue
            old = None if state is None else state[slot : slot + 1]
            early, read = None if "bias" in reading else bias, None if "history" in reading else old
            out = convolve(x[place], weight, early, activation, state=read)
            if "bias" in reading and bias is not None:
                out += bias[:, None]
            results["out"][place] = out
            if old is not None and reading.get("kept") != "old":
                new = out if reading.get("kept") == "outputs" else x[place]
                history = [old * (reading.get("kept") != "new"), new]
                joined = np.concatenate([widened(y) for y in history], axis=2)
                results["final_state"][slot] = joined[0, :, -old.shape[2] :]
        return results

    def model(self, trial: Trial, reading: Reading) -> Arrays:
        convolve = partial(self.spec.oracle, progress=False)
        inputs = {n: widened(x) if is_float(x) else x for n, x in trial.inputs.items()}
        return self._each_sequence(inputs, reading, convolve, np.float64)

    def truth(self, trial: Trial) -> Arrays:
        return self.model(trial, self.declared)

    def twin(self, trial: Trial, recipe: str) -> Arrays:
        def convolve(x: Array, *others: Any, state: Array | None) -> Array:
            if state is None:
                return causal_conv1d(x, *others)
            return causal_conv1d_update(x, state.copy(), *others)

        with parity_unwarned():
            return self._each_sequence(
                trial.inputs, self.declared, convolve, trial.inputs["x"].dtype
            )

    def promises(self, trial: Trial, recipe: str) -> bool:
        return trial.dtype == trial.inputs["weight"].dtype.name and "bias" not in trial.inputs

    def alternatives(self, outcome: Outcome) -> Iterator[Alternative]:
        yield from (Alternative(*slip) for slip in _SLIPS)
