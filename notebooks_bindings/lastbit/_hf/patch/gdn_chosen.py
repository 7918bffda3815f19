"""Stands in for HF's gated delta rule with an arithmetic that the user has chosen.

It is not eager's, so no call may fall back on eager: one that cannot be served raises.
"""

from collections.abc import Mapping
from typing import NamedTuple

from lastbit import _core, cases
from lastbit._base.foreign import Function, Keywords
from lastbit._base.profiles import DEFAULT_PROFILE, profile_for, warn_of_gap
from lastbit._ops.gdn import simulate
from lastbit._ops.gdn.backward import Gradients
from lastbit._torch import state

from .gdn_operators import Call, Results, Upstream
from .gdn_swap import GdnSwap
from .swap import Record

INVARIANT = "invariant-1"
_PLAN_KEYS = (*simulate.Precisions._fields, "chunk_size")


class Arithmetic(NamedTuple):
    """`lastbit.patch`'s three options."""

    rule: str | None
    profile: str | None
    plan: Mapping[str, str | int] | None

    def checked(self) -> "Arithmetic":
        """With the profile that the options imply."""
        rule, profile, plan = self
        if rule not in (None, "recurrent"):
            raise ValueError(f"rule: got {rule!r}, wanted 'recurrent' or None")
        if profile not in (None, *_core.profiles):
            raise ValueError(f"profile: got {profile!r}, wanted one of {', '.join(_core.profiles)}")
        if rule and profile not in (None, INVARIANT):
            raise ValueError(
                f"profile: got {profile!r}, wanted {INVARIANT!r} with rule='recurrent'"
            )
        profile = profile or (INVARIANT if rule else profile_for())
        if plan is None:
            return Arithmetic(rule, profile, None)
        if not isinstance(plan, Mapping):
            raise TypeError(f"plan: got {type(plan).__name__}, wanted a dict")
        for key in plan:
            if key not in _PLAN_KEYS:
                raise ValueError(f"plan: got {key!r}, wanted keys among {', '.join(_PLAN_KEYS)}")
        # A bad value is refused now, and not in the middle of a forward pass.
        trial: Keywords = cases.gated_delta_rule(tokens=1, key_size=1) | dict(plan)
        simulate.gated_delta_rule(**trial, rule=rule or "chunked", profile=profile)
        return Arithmetic(rule, profile, dict(plan))

    def is_the_models_own(self) -> bool:
        return self == (None, profile_for(), None)


class ChosenSwap(GdnSwap):
    def __init__(
        self, name: str, function: Function, current: Function, record: Record, chosen: Arithmetic
    ) -> None:
        super().__init__(name, function, current, record, gpu_bits=True)
        assert chosen.profile is not None
        self.rule, self.profile, self.plan = chosen.rule or self.rule, chosen.profile, chosen.plan
        if self.plan is not None and self.rule == "recurrent":  # it has no products to narrow
            self.plan = {key: x for key, x in self.plan.items() if key == "state"}

    def _refusal(self, given: Keywords) -> str:
        reason = self._obstacle(given)
        if not reason and state.tracked(given.values()):
            if self.plan is not None:
                reason = "a plan has no gradients; wanted a call under torch.no_grad()"
            elif self.is_kda:
                reason = "the rule with a gate for each channel has no gradients"
            elif self.profile != INVARIANT and (self.profile, self.rule) != (
                DEFAULT_PROFILE,
                "chunked",
            ):
                reason = f"{self.profile} has no gradients for the {self.rule} rule"
        if reason:
            raise NotImplementedError(f"lastbit.patch cannot serve {self.title}: {reason}")
        return ""

    def has_step(self, profile: str, keywords: Keywords) -> bool:
        return self.plan is None and super().has_step(profile, keywords)

    def require_parity(self, call: Call) -> None:
        """There is no eager to agree with."""

    def kernel(self, call: Call) -> Results:
        if self.plan is None:
            results, gap = self._run(call)
            if gap:
                warn_of_gap(self.title, gap)
        else:
            results = simulate.gated_delta_rule(
                *(call.query, call.key, call.value, call.g, call.beta),
                initial_state=call.initial_state,
                output_final_state=call.output_final_state,
                use_qk_l2norm_in_kernel=call.use_qk_l2norm_in_kernel,
                rule=self.rule,
                profile=self.profile,
                **self.plan,
            )
        self.record.count(self.op)
        return results

    def gradients(self, call: Call, upstream: Upstream) -> Gradients:
        found, gap = self._run_back(call, upstream)
        if gap:
            warn_of_gap(f"the gradients of {self.title}", gap)
        return found
