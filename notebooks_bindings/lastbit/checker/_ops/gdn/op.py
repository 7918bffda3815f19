"""The gated delta rule, as the checker sees it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from lastbit import _core, oracle, simulate
from lastbit._base.arrays import Array, dtype_name, is_tensor
from lastbit._base.profiles import DEFAULT_PROFILE, PROFILES
from lastbit._ops.gdn.call import GdnInputs, GdnOptions
from lastbit.checker._examination import Examination
from lastbit.checker._op import (
    SHARED_FEATURES,
    Alternative,
    Label,
    Need,
    Op,
    named,
    size_traits,
    tail_traits,
)
from lastbit.checker._trial import GRADIENT, UPSTREAM, Arrays, Fault, Outcome, Reading, Trial

from . import baselines as gdn_baselines
from . import gradients, readings, stage_slips
from .narrow_state import narrow_state_faults
from .readings import in_kernel_form, in_standard_form
from .suite import Suite

_PER_TOKEN = ("q", "k", "v", "g", "beta")
_FLAG = "use_qk_l2norm_in_kernel"
_RULES = {
    "chunked": "prefill",
    "recurrent": "decode",
    "layer": "decode for one token, else prefill",
}
_BITS = {"float32": 24, "float16": 11, "bfloat16": 8}


def _joined(pieces: list[Array]) -> Array:
    if not is_tensor(pieces[0]):
        return np.concatenate(pieces, axis=1)
    import torch

    return torch.cat(pieces, dim=1)


def _filled(like: Array, tokens: int, value: float) -> Array:
    shape = (like.shape[0], tokens, *like.shape[2:])
    return like.new_full(shape, value) if is_tensor(like) else np.full(shape, value, like.dtype)


class GatedDeltaRule(Op):
    name = "gated_delta_rule"
    outputs = ("out", "final_state")
    differentiable = gradients.NAMES
    read_only = ("cu_seqlens", "state_indices")
    limits = ("sizes", "heads", "max_tokens", "token_multiple")
    standard = readings.STANDARD
    conventions = readings.CONVENTIONS
    shown_with: ClassVar[Mapping[str, str]] = {"head_mapping": "grouped_heads", "epsilon": "l2norm"}
    features: ClassVar[Mapping[str, Need]] = {
        "gradients": Need.OPTIONAL,
        "state_gradients": Need.OPTIONAL,
        "initial_state": Need.REQUIRED,
        "l2norm": Need.REQUIRED,
        "beta_to_2": Need.REQUIRED,
        "grouped_heads": Need.OPTIONAL,
        "packing": Need.OPTIONAL,
        "scale": Need.OPTIONAL,
        "state_pool": Need.OPTIONAL,
        **SHARED_FEATURES,
    }
    keywords: ClassVar[Mapping[str, str]] = {
        "packing": "cu_seqlens",
        "scale": "scale",
        "state_pool": "state_indices",
    }
    recipes: ClassVar[Mapping[str, str]] = {
        f"{profile}/{rule}": f"the profile {profile}, {use}"
        for profile in PROFILES
        for rule, use in _RULES.items()
    }
    eager_recipes = tuple(f"{DEFAULT_PROFILE}/{rule}" for rule in _RULES)
    hardships: ClassVar[Mapping[str, Label]] = {
        "parallel": Label(
            "unstable inverse",
            "parallel keys",
            "on near-parallel keys with beta near 1, as an inverse by powers of L does",
        ),
        "decay": Label(
            "exponent range", "strong decay", "where the gates of a chunk sum far below 0"
        ),
        "range": Label("exponent range", "value range", "on very large or very small values"),
        "zeros": Label("formula", "zero inputs", "where some of q, k, v, g or beta are exactly 0"),
        "beta": Label("formula", "beta above 1", "with beta up to 2"),
        "long": Label("carry", "long sequence", "on a long sequence with slow decay"),
        "scale": Label("flag", "scale keyword", "with scale="),
        "packed": Label("carry", "packing", "on packed sequences, which differ from separate ones"),
        "pool": Label("indexing", "state pool", "on a pool of states with a padding slot"),
    }

    def validate(self) -> None:
        contract = self.contract
        if contract.heads and contract.heads[0] % contract.heads[1]:
            raise ValueError(
                f"heads: got {contract.heads}, wanted a multiple of the key heads first"
            )
        if (contract.max_tokens or 0) % (contract.token_multiple or 1):
            raise ValueError(
                f"max_tokens: got {contract.max_tokens}, wanted a multiple of token_multiple"
            )

    def suite(self) -> Iterator[Trial]:
        for dtype in self.contract.dtypes:
            yield from Suite(self, dtype)

    def axes(self, name: str, inputs: Arrays) -> str:
        if name in ("q", "k") and inputs["k"].shape[2] != inputs["v"].shape[2]:
            return "btg-"
        if name.endswith("_state"):
            return "bh--"
        return "-" if name in self.read_only else "bth-"[: 3 if name in ("g", "beta") else 4]

    def extent(self, inputs: Arrays, letter: str) -> int:
        return len(inputs["v"]) if letter == "b" else super().extent(inputs, letter)

    def adopt(self, inputs: Arrays) -> tuple[Arrays, str]:
        case = {name: inputs[name] for name in _PER_TOKEN}
        case |= {"initial_state": inputs.get("initial_state"), _FLAG: bool(inputs.get(_FLAG))}
        for name in inputs.keys() - {*case, "cu_seqlens", "scale", "output_final_state"}:
            raise ValueError(f"got the input {name!r}, wanted only those of gated_delta_rule")
        if inputs.get("cu_seqlens") is not None:
            case["cu_seqlens"] = np.asarray(inputs["cu_seqlens"])
        if inputs.get("scale") is not None:
            case["scale"] = inputs["scale"]
        if "cu_seqlens" in case and (self.contract.max_tokens or self.contract.token_multiple):
            raise ValueError(
                "got cu_seqlens, wanted none beside max_tokens or token_multiple: "
                "packed sequences cannot be fed in pieces or padded"
            )
        # Asking for the envelope checks the shapes.
        state = self._turned("initial_state", case["initial_state"])
        standard = {"initial_state": state, "cu_seqlens": case.get("cu_seqlens")}
        self._gap(case | standard, "chunked", DEFAULT_PROFILE)
        return case, dtype_name(case["q"].dtype)

    def from_model(self, inputs: Arrays, recipe: Mapping[str, Any]) -> Arrays:
        g, gate = inputs["g"], self.declared["gate"]
        return inputs | {
            "g": g if gate == "log" else readings.gate_for_kernel(g.astype(np.float32), gate),
            "initial_state": self._turned("initial_state", inputs.get("initial_state")),
        }

    def features_of(self, inputs: Arrays) -> Iterator[str]:
        yield from super().features_of(inputs)
        if inputs["k"].shape[2] != inputs["v"].shape[2] and not self.contract.heads:
            yield "grouped_heads"
        if inputs["initial_state"] is not None:
            yield "initial_state"
        if inputs[_FLAG]:
            yield "l2norm"

    def shrinkable(self, trial: Trial) -> str:
        whole_rows = any(trial.inputs.get(name) is not None for name in self.read_only)
        whole_heads = self.contract.heads or "g" in self.axes("k", trial.inputs)
        return "".join(
            a
            for a, kept in zip("bht", (whole_rows, whole_heads, whole_rows), strict=True)
            if not kept
        )

    def invoke(self, fn: Callable[..., Any], arguments: Arrays, trial: Trial) -> Arrays:
        tokens = arguments["v"].shape[1]
        step = self.contract.max_tokens or tokens
        spans = pairwise([0, *trial.cuts, tokens])
        starts = [t for start, stop in spans for t in range(start, stop, step)]
        options = {"output_final_state": True} | arguments
        if len(starts) == 1:
            return self._invoke_padded(fn, options)
        outs, state = [], options["initial_state"]
        for start, stop in pairwise([*starts, tokens]):
            piece = {name: _joined([arguments[name][:, start:stop]]) for name in _PER_TOKEN}
            piece |= {"initial_state": state} | (
                {"output_final_state": True} if stop < tokens else {}
            )
            out, state = self._invoke_padded(fn, options | piece).values()
            outs.append(_joined([out]))  # a copy, in case the kernel uses its buffer again
        return {"out": _joined(outs), "final_state": state}

    def _invoke_padded(self, fn: Callable[..., Any], options: Arrays) -> Arrays:
        options = dict(options)
        tokens = options["v"].shape[1]
        if padding := -tokens % (self.contract.token_multiple or 1):
            idle = {"g": float(self.declared["gate"] == "multiplier"), "beta": 0.0}
            for name in _PER_TOKEN:
                x = options[name]
                options[name] = _joined([x, _filled(x, padding, idle.get(name, 1.0))])
        # A kernel that lacks a feature need not take its keyword.
        if not self.tries("l2norm") and not options[_FLAG]:
            del options[_FLAG]
        if not self.tries("initial_state") and options["initial_state"] is None:
            del options["initial_state"]
        q, k, v = (options.pop(name) for name in "qkv")
        returned = fn(q, k, v, **options)
        if not options["output_final_state"] and hasattr(returned, "shape"):
            returned = returned, None
        results = named(returned, self.outputs)
        if options.get("inplace_state"):
            results["final_state"] = options["initial_state"]
        return results | ({"out": results["out"][:, :tokens]} if padding else {})

    def declined(self, outcomes: Mapping[str, Outcome]) -> Iterator[tuple[str, str]]:
        if probe := outcomes.get("key-head-without-q"):
            state = probe.results.get("final_state", np.empty(0))
            if state.shape[1:2] == probe.trial.inputs["k"].shape[2:3] and not self.contract.heads:
                yield "grouped_heads", "it counts heads by q, as HF's own function does"

    def tidy(self, trial: Trial, results: Arrays) -> Arrays:
        slots, out = trial.inputs.get("state_indices"), results.get("out")
        if slots is not None and out is not None and out.shape[:1] == slots.shape:
            out[slots < 0] = 0
        return results

    def truth(self, trial: Trial) -> Arrays:
        case = in_standard_form(trial.inputs, self.declared)
        out, state = oracle.gated_delta_rule(**case, output_final_state=True, progress=False)
        results = in_kernel_form(trial.inputs, self.declared, out, state)
        if trial.backward:
            upstream = self._upstream(trial)
            found = oracle.gated_delta_rule_backward(
                **case,
                grad_out=upstream["out"],
                grad_final_state=upstream.get("final_state"),
                progress=False,
            )
            results |= self._gradients(
                {n: x for n, x in found._asdict().items() if case[n] is not None}
            )
        return results

    def _turned(self, name: str, x: Array) -> Array:
        vk = name.endswith("_state") and self.declared["state_layout"] == "vk"
        return x.swapaxes(2, 3) if vk and getattr(x, "ndim", None) == 4 else x

    def _upstream(self, trial: Trial) -> Arrays:
        given = {name: trial.inputs.get(UPSTREAM + name) for name in self.outputs}
        return {name: self._turned(name, x) for name, x in given.items() if x is not None}

    def _gradients(self, found: Arrays) -> Arrays:
        return {GRADIENT + name: self._turned(name, x) for name, x in found.items()}

    def _for_twins(self, trial: Trial) -> Arrays:
        case = in_standard_form(trial.inputs, self.declared)
        wide = [name for name, x in case.items() if getattr(x, "dtype", None) == np.float64]
        return case | {name: case[name].astype(np.float32) for name in wide + ["v"] * ("k" in wide)}

    def _simulated(self, trial: Trial, **plan: Any) -> Arrays:
        case = self._for_twins(trial) | plan
        out, state = simulate.gated_delta_rule(**case, output_final_state=True, dtype=trial.dtype)
        return in_kernel_form(trial.inputs, self.declared, out, state)

    def baselines(self, trial: Trial, precision: str) -> Iterator[Arrays]:
        case = self._for_twins(trial)
        plans = list(gdn_baselines.plans(case, trial.dtype, precision))
        if trial.family == "user" and precision != "float32":
            plans += gdn_baselines.jittered(case, precision, self.random)
        yield from (self._simulated(trial, **plan) for plan in plans)
        for chunk_size in (16, 64) if trial.backward else ():
            found = gradients.gradients(case, self._upstream(trial), chunk_size, _BITS[precision])
            yield self._gradients({name: x.astype(case[name].dtype) for name, x in found.items()})

    def sound_class(self, dtype: str) -> str:
        return "bfloat16"

    def class_of(self, trial: Trial, output: str, precision: str) -> str:
        return "float32" if trial.family == "idle" and output == "final_state" else precision

    def result_dtype(self, trial: Trial, output: str) -> str:
        if output.startswith(GRADIENT):
            return dtype_name(trial.inputs[output.removeprefix(GRADIENT)].dtype)
        return "float32" if output == "final_state" else trial.dtype

    def _plan(self, trial: Trial, recipe: str) -> dict[str, str]:
        profile, rule = recipe.split("/")
        if rule == "layer":
            decoding = trial.inputs["v"].shape[1] == 1 and trial.inputs["initial_state"] is not None
            rule = "recurrent" if decoding else "chunked"
        return {"rule": rule, "profile": profile}

    def _gap(self, case: Arrays, rule: str, profile: str) -> str:
        inputs = GdnInputs(*(case[name] for name in (*_PER_TOKEN, "initial_state", "cu_seqlens")))
        options = GdnOptions(case[_FLAG], case.get("scale"), profile=profile)
        return _core.gdn_parity_gap(rule, inputs, options)

    def promises(self, trial: Trial, recipe: str) -> bool:
        plan = self._plan(trial, recipe)
        tokens = trial.inputs["v"].shape[1]
        in_pieces = tokens > (self.contract.max_tokens or tokens)
        # Eager has no packing, and takes its summation orders from the strides and the batch.
        if trial.layout != "dense" or trial.family in ("packed", "pool") or trial.backward:
            return False
        if in_pieces and plan["rule"] == "chunked":
            return False
        return not self._gap(self._for_twins(trial), **plan)

    def twin(self, trial: Trial, recipe: str) -> Arrays:
        return self._simulated(trial, **self._plan(trial, recipe))

    def stages(self, trial: Trial) -> Arrays:
        true = oracle.gated_delta_rule_stages(**in_standard_form(trial.inputs, self.declared))
        twin = simulate.gated_delta_rule_stages(**self._for_twins(trial))
        both = {"oracle": true, "twin": twin}
        return {f"{who}.{name}": x for who, stages in both.items() for name, x in stages.items()}

    def model(self, trial: Trial, reading: Reading) -> Arrays:
        return readings.model(trial.inputs, reading)

    def alternatives(self, outcomes: Mapping[str, Outcome]) -> Iterable[Alternative]:
        return readings.alternatives(outcomes)

    def long_alternatives(self) -> Iterable[Alternative]:
        return stage_slips.alternatives()

    def undefined(self, trial: Trial, reading: Reading) -> bool:
        if trial.cuts and any(
            reading[e] for e in ("initial_state", "final_state", "carry", "stage")
        ):
            return True  # the model makes one call
        return reading["gate"] == "multiplier" and bool((trial.inputs["g"] <= 0).any())

    def traits(self, trial: Trial) -> Iterator[Label]:
        inputs = trial.inputs
        (_, tokens, _, key_size), value_size = inputs["k"].shape, inputs["v"].shape[3]
        for chunk in (16, 32, 64, 128):
            if tokens > chunk:
                yield Label("carry", "across chunks", f"more than {chunk} tokens")
        yield from tail_traits(tokens, "chunk")
        for chunk in (16, 32, 64):
            if tokens % chunk == 0:
                yield Label("indexing", "whole chunks", f"a length that is a multiple of {chunk}")
        if inputs["initial_state"] is None:
            yield Label("carry", "initial state", "no initial state")
        else:
            yield Label("carry", "initial state", "an initial state")
        if "g" in self.axes("k", inputs):
            yield Label("indexing", "head mapping", "fewer key heads than value heads")
        if key_size != value_size:
            yield Label("indexing", "head size", "K other than V")
        yield Label("flag", "l2norm", f"{_FLAG}={inputs[_FLAG]}")
        yield from super().traits(trial)
        yield from size_traits(key_size, "key size")
        yield from size_traits(value_size, "value size")

    def touches(self, trial: Trial, family: str) -> bool:
        if family == "parallel":  # so are random keys in few dimensions
            return trial.inputs["k"].shape[3] < 32 or "similar" in trial.name
        stems = {
            "decay": ("gate-", "gradient-decay"),
            "long": ("slow-fade",),
            "range": ("gate-", "large", "tiny-key", "gradient-tiny"),
        }
        return trial.name.startswith(stems.get(family, ()))

    def diagnose(self, examination: Examination) -> Iterator[Fault]:
        return narrow_state_faults(examination)

    def clue(self, outcome: Outcome) -> str:
        slots, pool = outcome.trial.inputs.get("state_indices"), outcome.results.get("final_state")
        before = outcome.trial.inputs["initial_state"]
        if slots is None or pool is None or pool.shape != before.shape:
            return ""
        stray = [i for i in range(len(pool)) if i not in slots and (pool[i] != before[i]).any()]
        return f"With the indices {slots.tolist()}, it wrote to the slots {stray}" if stray else ""
