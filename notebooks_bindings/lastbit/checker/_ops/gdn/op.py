"""The gated delta rule, as the checker sees it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np

from lastbit import _core, oracle, simulate
from lastbit._base.arrays import Array, dtype_name, is_tensor
from lastbit._base.foreign import Fields, Function
from lastbit._base.profiles import DEFAULT_PROFILE
from lastbit._ops.gates.call import gdn_gates
from lastbit._ops.gdn.call import GdnInputs, GdnOptions
from lastbit._ops.gdn.spec import GDN
from lastbit._ops.tables.hf_config import ConfigLike, count, text_model, without_nulls
from lastbit.checker._op import SHARED_FEATURES, Inquiry, Label, Need, Op, named
from lastbit.checker._ops import pools
from lastbit.checker._readings import Alternative, Fit, Reading
from lastbit.checker._reference import Baseline
from lastbit.checker._suite.factors import Blame, Factor, Settings
from lastbit.checker._trial import GRADIENT, UPSTREAM, Arrays, Outcome, Trial

from . import baselines, gradients, raw_gates, slips, suite, token_states
from .conventions import (
    CONVENTIONS,
    FLAG,
    PER_TOKEN,
    RAW,
    STANDARD,
    has_channel_gates,
    in_declared_form,
    in_kernel_form,
    in_standard_form,
    turned,
    without_padding,
)

_RULES = {
    "chunked": "prefill",
    "recurrent": "decode",
    "layer": "decode for one token, else prefill",
}
_BY_TOKEN = (*PER_TOKEN, "a", "b")


def _joined(pieces: list[Array]) -> Array:
    if not is_tensor(pieces[0]):
        return np.concatenate(pieces, axis=1)
    import torch

    return torch.cat(pieces, dim=1)


def _filled(like: Array, tokens: int, value: float) -> Array:
    shape = (like.shape[0], tokens, *like.shape[2:])
    return like.new_full(shape, value) if is_tensor(like) else np.full(shape, value, like.dtype)


def _is_idle(trial: Trial) -> bool:
    if "b" in trial.inputs:
        return bool((trial.inputs["b"] <= raw_gates.VANISHING).all())
    return not trial.inputs["beta"].any()


class GatedDeltaRule(Op):
    spec = GDN
    telltales = ({"beta"}, {"k", "v"})
    outputs = ("out", "final_state")
    differentiable = gradients.NAMES
    read_only = ("cu_seqlens", "state_indices", token_states.KEYWORD)
    limits = ("sizes", "heads", "max_tokens", "token_multiple")
    standard = STANDARD
    conventions = CONVENTIONS
    forms = ("gate", "state_layout")
    shown_with = {
        "head_mapping": "grouped_heads",
        "epsilon": "l2norm",
        "padding_slot": "state_pool",
        "state_dtype": "state_pool",
    }
    features = {
        "gradients": Need.OPTIONAL,
        "state_gradients": Need.OPTIONAL,
        "initial_state": Need.REQUIRED,
        "l2norm": Need.REQUIRED,
        "beta_to_2": Need.REQUIRED,
        "grouped_heads": Need.OPTIONAL,
        "packing": Need.OPTIONAL,
        "scale": Need.OPTIONAL,
        "state_pool": Need.OPTIONAL,
        "padding": Need.REQUIRED,
        "empty_sequences": Need.OPTIONAL,
        "float32_parameters": Need.OPTIONAL,
        "int64_indices": Need.OPTIONAL,
        "float32_beta": Need.OPTIONAL,
        "infinite_gate": Need.OPTIONAL,
        "no_gate": Need.OPTIONAL,
        "channel_gates": Need.OPT_IN,
        "token_states": Need.OPT_IN,
        **SHARED_FEATURES,
    }
    keywords = {
        "packing": "cu_seqlens",
        "scale": "scale",
        "state_pool": "state_indices",
    }
    recipes = {
        f"{profile}/{rule}": f"the profile {profile}, {use}"
        for profile in _core.profiles
        for rule, use in _RULES.items()
    }
    eager_recipes = tuple(f"{DEFAULT_PROFILE}/{rule}" for rule in _RULES)
    regimes = suite.REGIMES
    extras = suite.EXTRAS
    causal = True
    suspects = {
        "gate": ("g",),
        "beta": ("beta",),
        "gates": ("g", "beta"),
        **{name: (name,) for name in RAW},
        "state": ("initial_state",),
        "final state": ("final_state",),
        "q and k": ("q", "k"),
        "q": ("q",),
        "k": ("k",),
        "v": ("v",),
        "output": ("out",),
    }
    own_factors = ("gate", "beta", "q", "output")
    renamed = {
        "narrow state": Blame("narrow state", "narrow state"),
        "narrow final state": Blame("narrow state", "narrow state"),
        "state transposed": Blame("convention", "state transposed"),
        "final state transposed": Blame("convention", "state transposed"),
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

    @classmethod
    def like(cls, config: ConfigLike) -> dict[str, object]:
        fields = text_model(config).fields
        keys = ("key_head_dim", "value_head_dim", "num_value_heads", "num_key_heads")
        kda = without_nulls("like: linear_attn_config", fields.get("linear_attn_config", {}))
        fields |= {f"linear_{key}": x for key, x in kda.items()}
        if "linear_num_heads" in fields:  # a KDA model has one head size, and no grouped heads
            keys = ("head_dim", "head_dim", "num_heads", "num_heads")
        k, v, hv, hk = (count(f"like: linear_{key}", fields.get(f"linear_{key}")) for key in keys)
        return {"sizes": [(k, v)], "heads": (hv, hk)}

    def factors(self) -> Iterable[Factor]:
        return suite.factors(self)

    def build(self, settings: Settings) -> Arrays:
        return suite.build(self, settings)

    def cost(self, settings: Settings) -> float:
        return suite.cost(settings)

    def allows(self, settings: Settings) -> bool:
        return suite.allows(self, settings)

    def cuts(self, settings: Settings) -> tuple[int, ...]:
        return suite.cuts(settings)

    def left_out(self) -> dict[str, str]:
        reasons = super().left_out()
        if self.declared["gate"] != "raw":
            del reasons["float32_parameters"]
        if self.tries("gradients") and (
            self.declared["gate"] == "raw" or self.tries("channel_gates")
        ):
            why = "the checker has none for raw or per-channel gates"
            reasons |= dict.fromkeys(("gradients", "state_gradients"), why)
        return reasons

    def reach(self, trial: Trial) -> dict[str, int]:
        offsets = trial.inputs.get("cu_seqlens")
        if offsets is None:
            return super().reach(trial)
        longest = int(np.diff(offsets).max())
        return super().reach(trial) | {"tokens": longest, "packed sequences": len(offsets) - 1}

    def axes(self, name: str, inputs: Arrays) -> str:
        if name in ("q", "k") and inputs["k"].shape[2] != inputs["v"].shape[2]:
            return "btg-"
        if name.endswith("_state"):
            return "bh--"
        if name in ("A_log", "dt_bias"):
            return "h" if inputs[name].shape == inputs["A_log"].shape else "-"
        if name in self.read_only:
            return "-" * np.ndim(inputs[name])
        return "bth-"[: getattr(inputs.get(name), "ndim", 4)]

    def extent(self, inputs: Arrays, letter: str) -> int:
        return len(inputs["v"]) if letter == "b" else super().extent(inputs, letter)

    def adopt(self, inputs: Arrays) -> tuple[Arrays, str]:
        gates = RAW if self.declared["gate"] == "raw" else ("g", "beta")
        case = {name: inputs[name] for name in (*"qkv", *gates)}
        case |= {"initial_state": inputs.get("initial_state"), FLAG: bool(inputs.get(FLAG))}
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
        state = turned(case["initial_state"], self.declared)
        standard = {"initial_state": state, "cu_seqlens": case.get("cu_seqlens")}
        if "a" in case:
            standard |= named(gdn_gates(*(case[name] for name in RAW)), ("g", "beta"))
        self._gap(case | standard, "chunked", DEFAULT_PROFILE)
        return case, dtype_name(case["q"].dtype)

    def from_model(self, inputs: Arrays, recipe: Fields) -> Arrays:
        return in_declared_form(inputs, self.declared)

    def features_of(self, inputs: Arrays) -> Iterator[str]:
        yield from super().features_of(inputs)
        if inputs["k"].shape[2] != inputs["v"].shape[2] and not self.contract.heads:
            yield "grouped_heads"
        if inputs["initial_state"] is not None:
            yield "initial_state"
        if inputs[FLAG]:
            yield "l2norm"
        if has_channel_gates(inputs):
            yield "channel_gates"

    def worth_more_calls(self, trial: Trial) -> bool:
        # A loop over tokens is slow, so a quick check has time only for the plainest cases.
        small = self.space.cost(trial.settings or {}) <= self.space.cost({})
        telling = small and trial.family in ("ordinary", "user")
        return super().worth_more_calls(trial) and (telling or not self.contract.quick)

    def shrinkable(self, trial: Trial) -> str:
        whole_rows = any(trial.inputs.get(name) is not None for name in self.read_only)
        whole_heads = (
            self.contract.heads or "g" in self.axes("k", trial.inputs) or "a" in trial.inputs
        )
        return ("" if whole_rows else "bt") + ("" if whole_heads else "h")

    def layout_of(self, trial: Trial, name: str) -> str:
        if trial.layout == "column":
            return "column" if name == "state_indices" else "dense"
        dense = name in ("A_log", "dt_bias", *self.read_only)
        return "dense" if dense else super().layout_of(trial, name)

    def invoke(self, fn: Function, arguments: Arrays, trial: Trial) -> Arrays:
        tokens = arguments["v"].shape[1]
        step = self.contract.max_tokens or tokens
        spans = pairwise([0, *trial.cuts, tokens])
        starts = [t for start, stop in spans for t in range(start, stop, step)]
        options = {"output_final_state": True} | arguments
        if len(starts) == 1:
            return self._invoke_padded(fn, options)
        outs, state = [], options["initial_state"]
        given = [name for name in _BY_TOKEN if arguments.get(name) is not None]
        for start, stop in pairwise([*starts, tokens]):
            piece = {name: _joined([arguments[name][:, start:stop]]) for name in given}
            piece["initial_state"] = state
            if stop < tokens:
                piece["output_final_state"] = True
            out, state = self._invoke_padded(fn, options | piece).values()
            outs.append(_joined([out]))  # a copy, in case the kernel uses its buffer again
        return {"out": _joined(outs), "final_state": state}

    def _invoke_padded(self, fn: Function, options: Arrays) -> Arrays:
        options = dict(options)
        tokens = options["v"].shape[1]
        if padding := -tokens % (self.contract.token_multiple or 1):
            idle = {"g": float(self.declared["gate"] == "multiplier"), "beta": 0.0}
            idle |= dict.fromkeys("ab", raw_gates.VANISHING)
            for name in _BY_TOKEN:
                if (x := options.get(name)) is not None:
                    options[name] = _joined([x, _filled(x, padding, idle.get(name, 1.0))])
        # A kernel that lacks a feature need not take its keyword.
        if not self.tries("l2norm") and not options[FLAG]:
            del options[FLAG]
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

    def declines(self, feature: str, outcome: Outcome, call: Callable[[Trial], Outcome]) -> str:
        state = outcome.results.get("final_state", np.empty(0))
        if feature == "grouped_heads" and state.shape[1:2] == outcome.trial.inputs["k"].shape[2:3]:
            return "it counts heads by q, as HF's own function does"
        if feature == "infinite_gate" and not all(
            np.isfinite(x).all() for x in outcome.results.values()
        ):
            return "it gives NaN there, as eager's chunked rule does"
        return ""

    def tidy(self, trial: Trial, results: Arrays) -> Arrays:
        pooled = trial.inputs.get("state_indices") is not None
        if pooled and np.shape(results.get("out", ())) == trial.inputs["v"].shape:
            return results | {"out": without_padding(trial.inputs, self.declared, results["out"])}
        return results

    def truth(self, trial: Trial) -> Arrays:
        case = in_standard_form(trial.inputs, self.declared)
        out, state = self.spec.oracle(**case, output_final_state=True, progress=False)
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
                {n: x for n, x in found._asdict().items() if trial.inputs[n] is not None}
            )
        return results

    def _turned(self, name: str, x: Array) -> Array:
        return turned(x, self.declared) if name.endswith("_state") else x

    def _upstream(self, trial: Trial) -> Arrays:
        given = {name: trial.inputs.get(UPSTREAM + name) for name in self.outputs}
        return {name: self._turned(name, x) for name, x in given.items() if x is not None}

    def _gradients(self, found: Arrays) -> Arrays:
        return {GRADIENT + name: self._turned(name, x) for name, x in found.items()}

    def _for_twins(self, trial: Trial) -> Arrays:
        case = in_standard_form(trial.inputs, self.declared)
        wide = [name for name, x in case.items() if getattr(x, "dtype", None) == np.float64]
        if "k" in wide:  # the twins want q, k and v in one dtype
            wide.append("v")
        return case | {name: case[name].astype(np.float32) for name in wide}

    def _simulated(self, trial: Trial, keywords: Arrays, dtype: str) -> Arrays:
        asked = trial.inputs.get("output_final_state", True)  # FLA's bits depend on it
        out, state = simulate.gated_delta_rule(**keywords, output_final_state=asked, dtype=dtype)
        return in_kernel_form(trial.inputs, self.declared, out, state)

    def _baseline(self, trial: Trial, plan: baselines.Plan) -> Arrays:
        case = self._for_twins(trial)
        # A chunked algorithm cannot take -inf, and this gate closes just as well.
        case["g"] = np.where(np.isneginf(case["g"]), case["g"].dtype.type(-200), case["g"])
        if "b" in trial.inputs:  # a sigmoid made from tanh errs by this, however small it is
            case["beta"] = case["beta"] + np.float32(2**-24) * (case["beta"] > 0)
        return self._simulated(trial, case | plan(case), "float32")

    def _gradient_baseline(self, trial: Trial, chunk_size: int, precision: str) -> Arrays:
        case, upstream = self._for_twins(trial), self._upstream(trial)
        return self._gradients(gradients.baseline(case, upstream, chunk_size, precision))

    def baselines(self, trial: Trial, precision: str) -> list[Baseline]:
        erratic = trial.family == "user" or trial.inputs["v"].shape[1] < self.stretch
        erratic |= (trial.settings or {}).get("norms") == "tiny"  # its few long vectors dominate
        plans = baselines.plans(trial.dtype, precision, erratic=erratic)
        found: list[Baseline] = [partial(self._baseline, trial, plan) for plan in plans]
        for chunk_size in (16, 64) if trial.backward else ():
            found.insert(0, partial(self._gradient_baseline, trial, chunk_size, precision))
        return found

    def sound_class(self, dtype: str) -> str:
        return "bfloat16"

    def class_of(self, trial: Trial, output: str, precision: str) -> str:
        # With beta at 0 no product touches the state, so every class must keep it to FP32.
        idle = output == "final_state" and _is_idle(trial)
        return "float32" if idle else precision

    def result_dtype(self, trial: Trial, output: str) -> str:
        if output.startswith(GRADIENT):
            return dtype_name(trial.inputs[output.removeprefix(GRADIENT)].dtype)
        if output != "final_state":
            return trial.dtype
        return str(self.declared["state_dtype"]) if "state_indices" in trial.inputs else "float32"

    def _plan(self, trial: Trial, recipe: str) -> dict[str, str]:
        profile, rule = recipe.split("/")
        if rule == "layer":
            decoding = trial.inputs["v"].shape[1] == 1 and trial.inputs["initial_state"] is not None
            rule = "recurrent" if decoding else "chunked"
        return {"rule": rule, "profile": profile}

    def _gap(self, case: Arrays, rule: str, profile: str) -> str:
        inputs = GdnInputs(*(case[name] for name in (*PER_TOKEN, "initial_state", "cu_seqlens")))
        options = GdnOptions(case[FLAG], case.get("scale"), profile=profile)
        return _core.gdn_parity_gap(rule, inputs, options)

    def promises(self, trial: Trial, recipe: str) -> bool:
        plan = self._plan(trial, recipe)
        tokens = trial.inputs["v"].shape[1]
        in_pieces = tokens > (self.contract.max_tokens or tokens)
        # Eager has no packing, and takes its summation orders from the strides and the batch.
        indexed = any(trial.inputs.get(name) is not None for name in self.read_only)
        if trial.layout != "dense" or indexed or trial.backward:
            return False
        if in_pieces and (plan["rule"] == "chunked" or "output_final_state" in trial.inputs):
            return False
        return not self._gap(self._for_twins(trial), **plan)

    def twin(self, trial: Trial, recipe: str) -> Arrays:
        if "a" in trial.inputs:  # eager rounds the gates on its way
            softplus = "log" if has_channel_gates(trial.inputs) else "log1p"
            gates = gdn_gates(*(trial.inputs[name] for name in RAW), softplus=softplus)
            trial = replace(trial, inputs=trial.inputs | named(gates, ("g", "beta")))
        keywords = self._for_twins(trial) | self._plan(trial, recipe)
        results = self._simulated(trial, keywords, trial.dtype)
        if trial.backward and keywords["profile"] in (DEFAULT_PROFILE, "invariant-1"):
            found = gradients.of_twin(keywords, self._upstream(trial), keywords["profile"])
            results |= self._gradients(found)
        return results

    def stages(self, trial: Trial) -> Arrays:
        true = oracle.gated_delta_rule_stages(**in_standard_form(trial.inputs, self.declared))
        twin = simulate.gated_delta_rule_stages(**self._for_twins(trial))
        both = {"oracle": true, "twin": twin}
        return {f"{who}.{name}": x for who, stages in both.items() for name, x in stages.items()}

    def model(self, trial: Trial, reading: Reading) -> Arrays:
        return slips.model(trial.inputs, reading)

    def alternatives(self, outcome: Outcome) -> Iterable[Alternative | Fit]:
        return slips.alternatives(outcome)

    def undefined(self, trial: Trial, reading: Reading) -> bool:
        in_one_call = ("initial", "final", "carry", "stage", "state change", "final state change")
        if trial.cuts and any(entry in reading for entry in in_one_call):
            return True  # the model makes one call
        oblong = trial.inputs["k"].shape[3] != trial.inputs["v"].shape[3]
        return oblong and reading["state_layout"] != self.declared["state_layout"]

    def sign(self, outcome: Outcome) -> Label | None:
        state = np.ascontiguousarray(outcome.results.get("final_state", ()), np.float32)
        usable = np.isfinite(state).all() and len(np.unique(state.ravel()[:1024])) >= 64
        if not usable or (state.view(np.uint32) & 0x1FFF).any():
            return None
        text = (
            "no element of final_state has more than 11 significant bits. The state is kept in 16 "
            "bits, where small updates and slow decay are lost"
        )
        return Label("narrow state", "narrow state", text)

    def inspect(self, inquiry: Inquiry) -> Label | None:
        if inquiry.outcome.trial.inputs.get("state_indices") is not None:
            return pools.label_of(self, inquiry, "initial_state")
        return self._idle_drift(inquiry)

    def _idle_drift(self, inquiry: Inquiry) -> Label | None:
        """An idle state, which only decays, shows how the state and the decay are kept."""
        trial, miss = inquiry.outcome.trial, inquiry.miss
        if "beta" not in inquiry.blamed or not _is_idle(trial) or miss.error > 0.1:
            return None
        if "gates" in inquiry.blamed:
            text = "The decay of an idle state is not found to FP32 accuracy"
            return Label("narrow arithmetic", "narrow gate", text)
        text = "A state that nothing touches drifts, as if it were rounded to 16 bits on its way"
        return Label("narrow state", "narrow state", text)
