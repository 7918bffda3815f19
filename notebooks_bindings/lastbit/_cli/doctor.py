"""Shows the versions and the device, and runs each profile to see whether it holds here.

The exit code is 1 if a check fails. A check that cannot run here says so, and is not a pass.
"""

import argparse
import importlib.util
import platform
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from lastbit import _core, cases
from lastbit._base import eager, machine
from lastbit._base.arrays import Array
from lastbit._base.foreign import Keywords
from lastbit._base.headers import get_include
from lastbit._base.profiles import FLA_PROFILE, parity_unwarned, profile_for
from lastbit._evidence import fla, recorded
from lastbit._evidence.recorded import Entry, digest
from lastbit._ops.gdn.call import chunk_gated_delta_rule, recurrent_gated_delta_rule

_PACKAGES = ("numpy", "ml_dtypes", "torch", "transformers", *fla.PACKAGES, "kernels")
_INVARIANT = "invariant-1"

Trials = dict[str, Callable[[], bool]]


@dataclass(frozen=True)
class Check:
    title: str
    trials: Trials
    obstacle: str = ""
    """Why it cannot run here."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def _gpu() -> str | None:
    """The GPU that torch sees, whether or not this build has kernels for it."""
    if importlib.util.find_spec("torch") is None:
        return None
    import torch

    if not torch.cuda.is_available():
        return None
    major, minor = torch.cuda.get_device_capability()
    return f"{torch.cuda.get_device_name()} (sm_{major}{minor}, CUDA {torch.version.cuda})"


def _installed_profile() -> str | None:
    try:
        return profile_for() if eager.available() else None
    except ValueError:  # a release from before the rule
        return None


def _eager_holds(entry: Entry, device: str) -> bool:
    return entry.matches(entry.trial.eager(entry.trial.inputs(device)))


def _fla_holds(entry: Entry) -> bool:
    return entry.matches(fla.results(entry.trial, entry.trial.inputs("cuda")))


def _recorded_checks(profile: str, no_gpu: str, no_kernels: str) -> Iterator[Check]:
    entries = recorded.load(profile).entries

    def trials(holds: Callable[..., bool], device: str | None) -> Trials:
        return {x.trial.name: partial(holds, x, device) for x in entries if not x.large}

    yield Check("the CPU twin has the recorded bits", trials(Entry.holds, None))
    if _core.profiles[profile].on_gpu:
        yield Check(
            "the GPU kernels have the recorded bits", trials(Entry.holds, "cuda"), no_kernels
        )
    if profile == FLA_PROFILE:
        # One trial of each op, because FLA takes a minute or so to tune itself for each form.
        first = {entry.trial.op: entry for entry in reversed(entries)}.values()
        live: Trials = {entry.trial.name: partial(_fla_holds, entry) for entry in first}
        absent = "" if fla.available() else "needs fla-core"
        yield Check("FLA on this GPU has them too", live, absent or no_gpu)
        return
    absent = "" if _installed_profile() == profile else "needs a transformers of this profile"
    yield Check("HF eager on this GPU has them too", trials(_eager_holds, "cuda"), absent or no_gpu)


def _is_invariant(rule: Callable[..., tuple[Array, Array]], device: str | None) -> bool:
    """In a batch and packed, each sequence has the bits that the CPU gives it alone."""
    batch, tokens = 6, 70  # alone and together, they fall on either side of eager's thresholds
    case = cases.gated_delta_rule(batch=batch, tokens=tokens, key_size=64, with_state=True)
    state = case["initial_state"]
    arrays = {name: case[name] for name in ("q", "k", "v", "g", "beta")}

    def run(inputs: Keywords, device: str | None) -> tuple[Array, Array]:
        inputs = inputs if device is None else cases.to_torch(inputs, device)
        return rule(
            **inputs, output_final_state=True, use_qk_l2norm_in_kernel=True, profile=_INVARIANT
        )

    batched = arrays | {"initial_state": state}
    alone = [run({k: x[i : i + 1] for k, x in batched.items()}, None) for i in range(batch)]
    expected = [np.concatenate(results) for results in zip(*alone, strict=True)]
    packed = {name: x.reshape(1, -1, *x.shape[2:]) for name, x in arrays.items()}
    packed |= {"initial_state": state, "cu_seqlens": range(0, batch * tokens + 1, tokens)}
    return all(
        digest([out.reshape(expected[0].shape), final]) == digest(expected)
        for out, final in (run(batched, device), run(packed, device))
    )


def _invariance_checks(no_kernels: str) -> Iterator[Check]:
    def trials(device: str | None) -> Trials:
        rules = (chunk_gated_delta_rule, recurrent_gated_delta_rule)
        return {rule.__name__: partial(_is_invariant, rule, device) for rule in rules}

    yield Check("the CPU twin ignores batching and packing", trials(None))
    yield Check("so do the GPU kernels, with the same bits", trials("cuda"), no_kernels)


def _verdict(check: Check) -> tuple[bool, str]:
    """Whether it failed, and what to say."""
    if check.obstacle:
        return False, f"not run: {check.obstacle}"
    failed = []
    for name, trial in check.trials.items():
        try:
            if not trial():
                failed.append(name)
        except RuntimeError as error:
            return True, f"NO, {name} raised: {error}"
    if failed:
        return True, f"NO, {len(failed)} of {len(check.trials)} trials differ; first: {failed[0]}"
    return False, f"yes, in {len(check.trials)} trials"


def run(_: argparse.Namespace) -> int:
    gpu = _gpu()
    versions = machine.versions(*_PACKAGES)
    facts = versions | {name: "not installed" for name in _PACKAGES if name not in versions}
    facts["build"] = "with CUDA kernels" if _core.built_with_cuda else "CPU-only"
    facts["headers"] = get_include()
    facts["CPU"] = f"{platform.machine()}, {_core.cpu_instruction_set()}"
    facts["GPU"] = gpu or ("none" if "torch" in versions else "unknown without torch")
    for name, fact in facts.items():
        print(f"{name:14}{fact}")

    no_gpu = "" if gpu else "needs a GPU and torch"
    no_kernels = no_gpu or ("" if _core.built_with_cuda else "needs a build with CUDA")
    sections: dict[str, Iterator[Check]] = {}
    with parity_unwarned():  # the checks find out for themselves
        for profile in recorded.RECORDED_PROFILES:
            made = recorded.load(profile).versions
            peers = " and ".join(
                f"{x} {made[x]}" for x in ("transformers", *fla.PACKAGES) if x in made
            )
            origin = f"recorded with {peers} on an {made['gpu']}"
            sections[f"{profile}, {origin}"] = _recorded_checks(profile, no_gpu, no_kernels)
        sections[_INVARIANT] = _invariance_checks(no_kernels)
        failures = 0
        for heading, checks in sections.items():
            print(f"\n{heading}")
            for check in checks:
                failed, verdict = _verdict(check)
                failures += failed
                print(f"  {check.title:44}{verdict}", flush=True)
        if profile_here := _installed_profile():
            print(f"\nThe installed transformers has the arithmetic of {profile_here}.")
    if "fla-core" in versions:
        print("HF calls FLA for the rule here, so an unpatched model does not have eager's bits.")
    return 1 if failures else 0
