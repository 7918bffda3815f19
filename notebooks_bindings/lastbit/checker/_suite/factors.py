"""A factor is one property in which cases differ, such as the length or the kind of gates.

An op lists its factors and builds a case from their settings. The suite, the search for a failure's
trigger and the names of findings all come from that list.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

Setting: TypeAlias = int | str
Settings: TypeAlias = Mapping[str, Setting]
"""A value for some factors, by name. The others have their usual ones."""

DRAW = "draw"
"""A setting that belongs to no factor: each number draws other random values."""


class Blame(NamedTuple):
    """The kind and the name of a finding."""

    kind: str
    name: str


@dataclass(frozen=True)
class Level:
    """One value of a `Choice`."""

    value: str
    text: str = ""
    """It completes "The kernel is wrong only ..."."""
    blame: Blame | None = None
    """The finding, if taking this level away cures a failure."""
    features: tuple[str, ...] = ()
    crossed: bool = True
    """Whether it meets the other factors' levels. Otherwise it gets one case."""
    needs: Settings = field(default_factory=dict)
    """The settings that go with it, unless a case has its own for those factors."""
    shows: str = ""
    """The structural property that a kernel has if it is right here."""
    decides: bool = True
    """Whether a kernel that refuses it is taken to lack its features. If not, a later level
    decides, and the refusal is a failure if that one is served."""


@dataclass(frozen=True)
class Choice:
    """A factor with named levels. The first is the usual one."""

    name: str
    levels: tuple[Level, ...]
    hard: bool = False
    """Whether its other levels are hard values, as against shapes and ways to call."""
    simplest: str = ""
    """A level that leaves out a part of the op, to see whether the failure needs that part."""

    @property
    def usual(self) -> str:
        return self.levels[0].value

    def level(self, value: Setting) -> Level:
        return next(level for level in self.levels if level.value == value)


@dataclass(frozen=True)
class Size:
    """A factor that is a number, in which a failure's edge can be bisected."""

    name: str
    phrase: str
    """How to say a value, such as "{} tokens"."""
    usual: int
    ladder: tuple[int, ...]
    """Each of these gets a case. They lie on both sides of the likely edges."""
    crossed: tuple[int, ...]
    """Those that meet the other factors' levels too."""
    blame: Blame
    """The finding for a failure from some size on."""
    least: int = 1
    """How far it is cut in a case that is large on another axis."""
    remainder: Blame | None = None
    """The finding for a failure that depends on being a multiple of something, if another."""
    chunked: Blame | None = None
    """For a time axis, the finding for a failure from the second chunk on."""
    shows: str = ""


Factor: TypeAlias = Choice | Size


def size_of(settings: Settings) -> tuple[int, int]:
    """The two numbers of a "size" such as "96x192"."""
    first, _, second = str(settings["size"]).partition("x")
    return int(first), int(second or first)
