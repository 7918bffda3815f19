"""What each op tells the case files, trials, checker, report and benchmark about itself."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from random import Random
from typing import NamedTuple, TypeAlias

from lastbit._base.arrays import Array
from lastbit._base.foreign import Function
from lastbit._base.foreign import Keywords as Keywords
from lastbit._base.timing import Call
from lastbit._torch.operator import Operator

DTYPES = ("bfloat16", "float16", "float32")

Contenders: TypeAlias = dict[str, Callable[[], Call]]
"""By name, a function that prepares the call to time. It raises ImportError for a missing peer."""


class Recorded(NamedTuple):
    """A trial that scripts/record.py puts to HF eager. A `large` one takes seconds on a CPU."""

    case: Keywords
    options: Keywords = {}  # noqa: RUF012
    large: bool = False


class Benchmark(NamedTuple):
    name: str
    case: Keywords
    device: str = "cuda"
    host_bound: bool = False
    """Time the calls from Python, rather than the GPU's work."""
    contenders: Callable[[Keywords], Contenders] | None = None
    """In place of the mode's."""


class Headline(NamedTuple):
    title: str
    shape: str
    case: Keywords


@dataclass(frozen=True)
class Mode:
    """One use of an op, such as prefill or a backward pass. Its functions take the generator's
    inputs and `options` as keywords, leave them unchanged, and return an array or a tuple."""

    ours: Function
    eager: Function
    """Real HF eager, from the installed transformers. It takes tensors."""
    draw: Callable[[Random], Keywords]
    """The generator's keywords for a random trial in the envelope. Without a dtype, any will do."""
    recorded: Sequence[Recorded]
    """They lie on each side of every threshold at which eager changes its arithmetic."""
    benchmarks: Sequence[Benchmark] = ()
    peers: Callable[[Keywords], Contenders] = lambda inputs: {}
    """What else to time, or a leaner call of "lastbit" or "eager"."""
    headline: Callable[[int], Headline] | None = None
    """Its row at the top of the report, for a number of tokens."""
    options: Keywords = field(default_factory=dict)
    default_profile_only: bool = False
    """Whether it is recorded for no other, though its op has profiles."""

    def contenders(self, inputs: Keywords) -> Contenders:
        return {
            "lastbit": lambda: partial(self.ours, **inputs),
            "eager": lambda: partial(self.eager, **inputs),
            **self.peers(inputs),
        }


@dataclass(frozen=True)
class Spec:
    name: str
    """As case files and the checker spell it."""
    oracle: Function
    generate: Callable[..., Keywords] = dict
    operators: Sequence[Operator[object]] = ()
    """Each names its inputs, and has its torch schema."""
    modes: Mapping[str, Mode] = field(default_factory=dict)
    """By the name that trials and recordings use, which no other op's mode has."""
    has_profiles: bool = False
    """Whether `ours` takes `profile`."""
    gradients_of: str | None = None
    """For a backward pass, its op. The checker has it as a feature of that op."""
    fused: bool = False
    """Whether it is other ops in one launch. The checker takes those, and not this."""


def peer(module: str, name: str) -> Function:
    function: Function = getattr(importlib.import_module(module), name)
    return function


def copying(*tensors: Array) -> Call:
    """One `copy_` of as many bytes as the tensors hold."""
    source = peer("torch", "cat")([x.flatten() for x in tensors])
    target = source.clone()

    def call() -> None:
        target.copy_(source)

    return call
