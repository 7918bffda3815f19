"""`lastbit.patch`: lastbit's kernels inside an HF model, with no bit changed.

`binding` makes one model's layers find a swap where they would find HF's function. A swap
(`rope_swap`, `gdn_swap`) tests itself against that function and then serves its calls. `layer`
does the same for the ops around them.
"""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack

import torch

from lastbit._base.foreign import Foreign, Function
from lastbit._base.profiles import DEFAULT_PROFILE, FLA_PROFILE

from . import binding
from .gdn_chosen import INVARIANT, Arithmetic, ChosenSwap
from .gdn_fla import FlaSwap
from .gdn_swap import GdnSwap, Unswapped, is_rule
from .layer import Layers, Policy
from .rope_swap import RopeSwap, is_rope
from .swap import Record, Swap, fla_within

__all__ = ["Patch", "patch"]


class Patch:
    """What `patch` did to a model, and the way to undo it."""

    def __init__(self, record: Record, layer_record: Record, undo: ExitStack) -> None:
        self._record, self._layer_record, self._undo = record, layer_record, undo

    @property
    def calls(self) -> dict[str, int]:
        """How many calls of these two ops were served: {"rope": n, "gated_delta_rule": n}."""
        return dict(self._record.calls)

    @property
    def eager(self) -> dict[str, list[str]]:
        """For each function of RoPE or of the rule that has had a call stay eager, the reasons."""
        return {name: list(reasons) for name, reasons in self._record.eager.items()}

    @property
    def layer_calls(self) -> dict[str, int]:
        """As `calls`, for the convolution, the gates, the norms and the one-launch decode step."""
        return dict(self._layer_record.calls)

    @property
    def layer_eager(self) -> dict[str, list[str]]:
        """As `eager`, for the ops that `layer_calls` counts."""
        return {name: list(reasons) for name, reasons in self._layer_record.eager.items()}

    @property
    def replaced(self) -> dict[str, str]:
        """For each function whose work another package did, that package."""
        return dict(self._record.replaced)

    def undo(self) -> None:
        """Puts the model back as it was. A second call does nothing."""
        self._undo.close()

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        counts = self.calls | {op: count for op, count in self.layer_calls.items() if count}
        served = ", ".join(f"{op} {count}" for op, count in counts.items())
        lines = [f"calls served by lastbit: {served}"]
        lines += [f"{name} replaces {package}" for name, package in self.replaced.items()]
        for name, reasons in (*self.eager.items(), *self.layer_eager.items()):
            lines += [f"{name} stays eager: {reason}" for reason in reasons]
        return "\n".join(lines)


def patch(
    model: Foreign,
    *,
    gpu_bits: bool = False,
    rule: str | None = None,
    profile: str | None = None,
    plan: Mapping[str, str | int] | None = None,
) -> Patch:
    """Swaps lastbit's kernels into `model`, and into no other model.

    They do RoPE, the norms of q and k, and a GDN layer's convolution, gates, rule and gated norm.
    The swap takes effect at once, and lasts until `undo()` or the end of the `with` block. Each
    kind of call is first tested against the model's own code, bit for bit. What cannot be served
    with eager's bits stays eager, and the handle says why.

    Args:
        model: An HF model, or any torch module that holds HF's layers.
        gpu_bits: On a CPU, compute the gated delta rule as eager does on a Hopper GPU. That changes
            the model's results, since eager on a CPU adds in other orders.
        rule: "recurrent" gives all these ops one arithmetic: that of the profile "invariant-1",
            with the recurrent rule in every call. Training, prefill and decode then agree.
        profile: Compute the gated delta rule in this profile, on any device that it has.
            "hf-5.17-hopper" and "invariant-1" apply to the ops around the rule too. In a model that
            calls FLA, "fla-0.6-hopper" changes no bit, and leaves to FLA what it cannot serve.
        plan: Compute the rule on the CPU under these keywords of
            `lastbit.simulate.gated_delta_rule`, such as {"state": "bfloat16"}. A plan has no
            gradients.

    Where one of the last three departs from the model's own arithmetic, a call that cannot be
    served raises NotImplementedError, and never stays eager.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model: got {type(model).__name__}, wanted a torch module")
    if not isinstance(gpu_bits, bool):
        raise TypeError(f"gpu_bits: got {gpu_bits!r}, wanted True or False")
    if any(binding.is_bound(layer) for layer in model.modules()):
        raise ValueError(
            "model: got one that is patched already, or whose layer ops are being captured, "
            "wanted its patch undone first"
        )
    record = Record()
    chosen = Arithmetic(rule, profile, plan).checked()
    keeps_bits = chosen.is_the_models_own() or profile == FLA_PROFILE

    def make_swap(name: str, function: Function, current: Function) -> Swap:
        if is_rope(name):
            return RopeSwap(function, record)
        if keeps_bits and not is_rule(name) and fla_within(current):
            return Unswapped(function, current, record, "FLA does its work, in its own arithmetic")
        if chosen.is_the_models_own():
            return GdnSwap(name, function, current, record, gpu_bits or profile is not None)
        if profile == FLA_PROFILE and fla_within(current):
            return FlaSwap(name, function, current, record)
        return ChosenSwap(name, function, current, record, chosen)

    if chosen.profile == INVARIANT:
        policy = Policy(("cpu", "cuda"), INVARIANT)
    else:
        policy = Policy(("cpu", "cuda") if profile == DEFAULT_PROFILE else ("cuda",))

    with ExitStack() as undo:
        layers = Layers(policy, undo, departs=not keeps_bits)
        binder = binding.Binder(layers, record, undo, make_swap)
        if not sum(binder.bind(layer) for layer in model.modules()):
            warnings.warn(
                f"lastbit.patch changed nothing: it found no call of RoPE or of the gated delta "
                f"rule that it can swap in a {type(model).__name__}",
                stacklevel=2,
            )
        if record.replaced and chosen.is_the_models_own():
            packages = " and ".join(sorted(set(record.replaced.values())))
            warnings.warn(
                f"lastbit.patch replaces {packages} in this model: the gated delta rule now has "
                "eager's bits, and a call that stays eager runs HF's own code. "
                f"profile={FLA_PROFILE!r} keeps FLA's bits",
                stacklevel=2,
            )
        return Patch(record, policy.record, undo.pop_all())
