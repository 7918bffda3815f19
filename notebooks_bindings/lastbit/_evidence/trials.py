"""A trial is one seeded call that both lastbit and real HF eager can answer."""

from dataclasses import dataclass, field
from random import Random

from lastbit._base.arrays import Array
from lastbit._base.foreign import Keywords
from lastbit._base.profiles import DEFAULT_PROFILE
from lastbit._ops.draws import to_torch
from lastbit._ops.registry import MODES, SPEC_OF_MODE
from lastbit._ops.spec import DTYPES


@dataclass(frozen=True)
class Trial:
    op: str
    """The name of a mode."""
    case: Keywords
    """The generator's keywords."""
    options: Keywords = field(default_factory=dict)
    """More keywords, which HF's function takes too."""

    @classmethod
    def draw(cls, op: str, seed: int) -> "Trial":
        """A random one inside the envelope."""
        rng = Random(f"{op} {seed}")
        case = MODES[op].draw(rng)
        case.setdefault("dtype", rng.choice(DTYPES))
        return cls(op, case | {"seed": seed})

    @property
    def name(self) -> str:
        settings = (f"{key}={value}" for key, value in (self.case | self.options).items())
        return " ".join((self.op, *settings))

    def inputs(self, device: str | None = None) -> Keywords:
        """NumPy arrays, or tensors on `device`."""
        case = SPEC_OF_MODE[self.op].generate(**self.case) | MODES[self.op].options | self.options
        return case if device is None else to_torch(case, device)

    def ours(self, inputs: Keywords, profile: str = DEFAULT_PROFILE) -> tuple[Array, ...]:
        choice = {"profile": profile} if SPEC_OF_MODE[self.op].has_profiles else {}
        return results_in(MODES[self.op].ours(**inputs, **choice))

    def eager(self, inputs: Keywords) -> tuple[Array, ...]:
        """`inputs` are tensors. The profile is that of the installed transformers."""
        return results_in(MODES[self.op].eager(**inputs))


def results_in(returned: object) -> tuple[Array, ...]:
    """The arrays that a call returned."""
    results = returned if isinstance(returned, tuple) else (returned,)
    return tuple(x for x in results if x is not None)
