"""The causal convolution, as the checker sees it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from lastbit import _core
from lastbit._base.arrays import Array, is_tensor
from lastbit._base.foreign import Function, Keywords
from lastbit._ops.conv.call import ConvInputs
from lastbit._ops.conv.spec import CONV
from lastbit._ops.tables.hf_config import ConfigLike
from lastbit.checker._op import COutput, Inquiry, Label, Need, WrongReturnError, named
from lastbit.checker._ops import activations, pools, simple
from lastbit.checker._ops.gdn.op import GatedDeltaRule
from lastbit.checker._ops.simple import SimpleOp, is_float, widened
from lastbit.checker._ops.terms import stacked
from lastbit.checker._readings import Alternative, Fit, Reading
from lastbit.checker._reference import UNIT_ROUNDOFF, Baseline
from lastbit.checker._suite.factors import Factor, Settings
from lastbit.checker._trial import GRADIENT, UPSTREAM, Arrays, Outcome, Trial

from . import suite

_ACTIVATIONS = ("silu", "none")
_FROM_STATE = UPSTREAM + "final_state"
# entry, value, kind, name, text
_SLIPS = (
    ("taps", "by tap", "indexing", "weight layout", "The weight's memory is read as [taps, C]"),
    ("taps", "reversed", "formula", "taps reversed", "The first tap meets the current token"),
    ("bias", "late", "formula", "bias order", "The bias is added after the activation"),
    ("packing", "ignored", "carry", "packing", "A sequence sees the end of the one before it"),
    ("history", "unread", "carry", "state ignored", "Zeros stand in for the state's inputs"),
    (
        "history",
        "reversed",
        "carry",
        "state order",
        "The state is read with its newest input first",
    ),
    (
        "history",
        "oldest",
        "carry",
        "state order",
        "Of a state of W inputs, it reads the oldest W - 1",
    ),
    ("history", "updated", "carry", "state order", "The state is updated before it is read"),
    ("kept", "old", "carry", "state not updated", "The state is left as it was"),
    ("kept", "outputs", "carry", "state contents", "The state keeps outputs, not inputs"),
    ("kept", "new", "carry", "short sequence", "A short call drops the old part of the state"),
)


def _joined(pieces: list[Array]) -> Array:
    if not is_tensor(pieces[0]):
        return np.ascontiguousarray(np.concatenate(pieces, 2))
    import torch

    return torch.cat(pieces, 2).contiguous()


def _shifted(state: Array, x: Array) -> Array:
    return np.concatenate([widened(state), widened(x)], 2)[..., -state.shape[2] :]


def _state_as_read(state: Array | None, x: Array, slip: object) -> Array | None:
    if state is None or slip == "unread":
        return None
    if slip == "updated":
        return _shifted(state, x)
    return {"reversed": state[..., ::-1], "oldest": np.roll(state, 1, -1)}.get(str(slip), state)


class CausalConv1d(SimpleOp):
    spec = CONV
    c_outputs = (COutput("out", "x"),)
    outputs = ("out",)
    positional = ("x", "weight")
    differentiable = ("x", "weight", "bias", "state")
    read_only = ("weight", "bias", "cu_seqlens", "state_indices")
    letters = {
        **dict.fromkeys(("x", "out"), "b-t"),
        **dict.fromkeys(("state", "final_state"), "b--"),
        "weight": "--",
        "bias": "-",
    }
    nouns = {"-": "channel"}
    limits = ("sizes", "max_tokens")
    max_size = 32768
    causal = True
    standard = {"activation": "silu", "state_length": "W", "padding_slot": -1}
    conventions = {
        "activation": _ACTIVATIONS,
        "state_length": ("W", "W-1"),
        "padding_slot": pools.ANY_SLOT,
    }
    shown_with = {
        "state_length": "state",
        "padding_slot": "state_pool",
    }
    keywords = {
        "bias": "bias",
        "state": "state",
        "packing": "cu_seqlens",
        "state_pool": "state_indices",
    }
    features = {
        **dict.fromkeys(keywords, Need.OPTIONAL),
        "model_layout": Need.REQUIRED,
        "padding": Need.REQUIRED,
        "empty_sequences": Need.OPTIONAL,
        "other_widths": Need.PIECEMEAL,
        **simple.FEATURES,
        "initial_state_gradients": Need.OPTIONAL,
        "state_gradients": Need.OPTIONAL,
    }
    recipes = {"hf-hopper": "those of lastbit.causal_conv1d"}
    eager_recipes = ("hf-hopper",)
    suspects = {name: (name,) for name in ("x", "weight", "bias", "state", "out", "final_state")}
    regimes = ({}, {"tokens": 1})
    extras = (*suite.EXTRAS, *simple.EXTRAS)

    @classmethod
    def like(cls, config: ConfigLike) -> dict[str, object]:
        rule: Keywords = GatedDeltaRule.like(config)
        ((key_size, value_size),), (heads, key_heads) = rule["sizes"], rule["heads"]
        return {"sizes": 2 * key_heads * key_size + heads * value_size}

    def factors(self) -> Iterator[Factor]:
        return suite.factors(self)

    def fits(self, settings: Settings) -> bool:
        return suite.allows(self, settings)

    def cost(self, s: Settings) -> float:
        work = int(s["rows"]) * (int(s["tokens"]) + 8) * int(s["size"]) / 128
        return work * (simple.BACKWARD_COST if s["backward"] == "yes" else 1)

    def draw(self, settings: Settings) -> Arrays:
        return suite.draw(self, settings)

    def build(self, settings: Settings) -> Arrays:
        case = super().build(settings)
        if settings["upstream"] == "final-state":
            state = case["state"]
            case[_FROM_STATE] = self.random(settings, _FROM_STATE, state.shape, dtype=state.dtype)
        return case

    def reach(self, trial: Trial) -> dict[str, int]:
        sizes = dict(zip(("rows", "channels", "tokens"), trial.inputs["x"].shape, strict=True))
        if (offsets := trial.inputs.get("cu_seqlens")) is not None:
            sizes |= {"tokens": int(np.diff(offsets).max()), "packed sequences": len(offsets) - 1}
        return sizes

    def extent(self, inputs: Arrays, letter: str) -> int:
        return len(inputs["x"]) if letter == "b" else super().extent(inputs, letter)

    def adopt(self, inputs: Arrays) -> tuple[Arrays, str]:
        activation = inputs.get("activation", self.declared["activation"]) or "none"
        if activation != self.declared["activation"]:
            raise ValueError(f"activation: got {activation!r}, wanted the declared one")
        if self.contract.max_tokens and inputs.get("cu_seqlens") is not None:
            raise ValueError("got cu_seqlens, wanted none beside max_tokens")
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

    def invoke(self, fn: Function, arguments: Arrays, trial: Trial) -> Arrays:
        """A decode kernel is fed in pieces, and always gets a state."""
        if not (step := self.contract.max_tokens):
            results = self._invoke_once(fn, arguments)
            if _FROM_STATE in trial.inputs:
                state = results["final_state"]
                if state is arguments["state"] or not getattr(state, "requires_grad", False):
                    raise WrongReturnError("it returns no new state that carries a gradient")
            return results
        x, state, outs = arguments["x"], arguments.get("state"), []
        if state is None:
            shape = (*x.shape[:2], suite.state_length(self, arguments["weight"].shape[1]))
            state = x.new_zeros(shape) if is_tensor(x) else np.zeros(shape, x.dtype)
        for start in range(0, x.shape[2], step):
            piece = x if x.shape[2] <= step else _joined([x[:, :, start : start + step]])
            out, state = self._invoke_once(fn, arguments | {"x": piece, "state": state}).values()
            outs.append(_joined([out]))  # a copy, in case the kernel uses its buffer again
        return {"out": _joined(outs)} | ({"final_state": state} if "state" in arguments else {})

    def _invoke_once(self, fn: Function, arguments: Arrays) -> Arrays:
        """A state is updated in place, unless the kernel returns the new one too."""
        returned = self.returned(fn, arguments)
        if "state" not in arguments:
            return {"out": returned}
        several = isinstance(returned, tuple | list)
        return named(
            returned if several else (returned, arguments["state"]), ("out", "final_state")
        )

    def declines(self, feature: str, outcome: Outcome, call: Callable[[Trial], Outcome]) -> str:
        if feature == "initial_state_gradients" and GRADIENT + "state" not in outcome.results:
            return "no gradient reaches the state"
        return super().declines(feature, outcome, call)

    def _sequences(
        self, inputs: Arrays, reading: Reading
    ) -> Iterator[tuple[slice | tuple[slice, ...], int | None]]:
        """Where each sequence is in x, and its slot in the state; None if it is padding."""
        spans = [np.s_[i : i + 1] for i in range(len(inputs["x"]))]
        places: list[slice | tuple[slice, ...]] = list(spans)
        if "cu_seqlens" in inputs and "packing" not in reading:
            places = [np.s_[:, :, start:stop] for start, stop in pairwise(inputs["cu_seqlens"])]
        slots = inputs.get("state_indices", range(len(places)))
        for place, slot in zip(places, slots, strict=False):
            padding = "state_indices" in inputs and (slot < 0 or slot == reading["padding_slot"])
            yield place, None if padding else int(slot)

    def tidy(self, trial: Trial, results: Arrays) -> Arrays:
        """A NaN may spread within its packed sequence, so only the other sequences are judged."""
        x, packed_nan = trial.inputs["x"], trial.family == "nan" and "cu_seqlens" in trial.inputs
        if np.shape(results.get("out", ())) == x.shape:
            for place, slot in self._sequences(trial.inputs, self.declared):
                if slot is None or (packed_nan and np.isnan(x[place]).any()):
                    results["out"][place] = 0
        return results

    def model(self, trial: Trial, reading: Reading) -> Arrays:
        inputs = {n: widened(x) if is_float(x) else x for n, x in trial.inputs.items()}
        x, weight = inputs["x"], inputs["weight"]
        bias, state = inputs.get("bias"), inputs.get("state")
        misread = {"reversed": weight[:, ::-1], "by tap": weight.reshape(weight.shape[::-1]).T}
        weight = misread.get(str(reading.get("taps")), weight)
        early, late = (None, bias) if "bias" in reading else (bias, None)
        own = "silu" if reading["activation"] == "silu" else None  # the oracle has no other
        results = {"out": np.zeros(x.shape)} | (
            {} if state is None else {"final_state": state.copy()}
        )
        for place, slot in self._sequences(inputs, reading):
            if slot is None or not x[place].size:
                continue
            old = None if state is None else state[slot : slot + 1]
            read = _state_as_read(old, x[place], reading.get("history"))
            out = self.spec.oracle(x[place], weight, early, own, state=read, progress=False)
            out = out if own else activations.activated(reading["activation"], out)
            results["out"][place] = out if late is None else out + late[:, None]
            if old is not None and (kept := reading.get("kept")) != "old":
                new = out if kept == "outputs" else x[place]
                results["final_state"][slot] = _shifted(old * (kept != "new"), new)[0]
        return self.tidy(trial, results)

    def forward(self, trial: Trial) -> Arrays:
        return self.model(trial, self.declared)

    def gradient_terms(self, trial: Trial) -> Arrays:
        inputs = trial.inputs
        x, weight, state = widened(inputs["x"]), widened(inputs["weight"]), inputs.get("state")
        sums = self.model(trial, {**self.declared, "activation": "none"})["out"]
        slope = activations.slope(self.declared["activation"], sums).sum(0)
        of_sums = inputs[UPSTREAM + "out"] * slope
        channels, taps = weight.shape
        history = np.zeros((1, channels, taps)) if state is None else widened(state)
        kept = history.shape[2]
        # An input has a term for each tap, and one for its place in the final state.
        of_x, of_state = np.zeros((taps + 1, *x.shape)), np.zeros((taps + 1, *history.shape))
        of_weight = np.zeros((taps, *x.shape))
        for row, (place, _) in enumerate(self._sequences(inputs, self.declared)):
            slot, tokens = 0 if state is None else row, x[place].shape[2]
            line = np.concatenate([history[slot], x[place][0]], 1)
            of_line = np.zeros((taps + 1, *line.shape))
            for tap, start in enumerate(range(kept - taps + 1, kept + 1)):
                met = np.s_[:, start : start + tokens]
                of_line[tap][met] = of_sums[place][0] * weight[:, tap, None]
                of_weight[tap][place] = of_sums[place] * line[met]
            if _FROM_STATE in inputs:
                of_line[taps, :, tokens:] = inputs[_FROM_STATE][slot]
            of_state[:, slot] = of_line[..., :kept]
            for whole, part in zip(of_x, of_line[..., kept:], strict=True):
                whole[place] = part
        found = {"x": of_x, "weight": stacked(weight, of_weight.transpose(1, 3, 2, 0))}
        if "bias" in inputs:
            found["bias"] = stacked(inputs["bias"], of_sums.swapaxes(1, 2))
        return found if state is None else found | {"state": of_state}

    def sound(self, trial: Trial) -> list[Baseline]:
        return [*super().sound(trial), partial(self._with_narrow_sums, trial)]

    def _with_narrow_sums(self, trial: Trial) -> Arrays:
        """Products and sums in the inputs' dtype err by the size of the terms, which may cancel."""
        linear = {**self.declared, "activation": "none"}
        squares = {n: widened(x) ** 2 if is_float(x) else x for n, x in trial.inputs.items()}
        size = np.sqrt(self.model(replace(trial, inputs=squares), linear)["out"])
        # A rounding errs by 0.4 units in RMS, and each tap has about one.
        units = 0.4 * np.sqrt(trial.inputs["weight"].shape[1])
        sums = self.model(trial, linear)["out"] + units * UNIT_ROUNDOFF[trial.dtype] * size
        return {"out": activations.activated(self.declared["activation"], sums)}

    def _call(self, trial: Trial) -> ConvInputs:
        given: Arrays = {name: trial.inputs.get(name) for name in ConvInputs._fields}
        activation = "silu" if self.declared["activation"] == "silu" else None
        padding = pools.padding_slot(self.declared)
        return ConvInputs(**given)._replace(activation=activation, padding_slot=padding)

    def twin(self, trial: Trial, recipe: str) -> Arrays:
        call = self._call(trial)
        if call.state is None:
            return {"out": _core.causal_conv1d(call)[0]}
        state = call.state.copy()
        return {"out": _core.causal_conv1d(call._replace(state=state))[0], "final_state": state}

    def promises(self, trial: Trial, recipe: str) -> bool:
        call = self._call(trial)
        return call.x.dtype == call.weight.dtype and not _core.conv_parity_gap(call)

    def inspect(self, inquiry: Inquiry) -> Label | None:
        pooled = "state_indices" in inquiry.outcome.trial.inputs
        return pools.label_of(self, inquiry, "state") if pooled else None

    def alternatives(self, outcome: Outcome) -> Iterator[Alternative | Fit]:
        yield from activations.alternatives("The sum goes", _ACTIVATIONS)
        yield from (Alternative(*slip) for slip in _SLIPS)
