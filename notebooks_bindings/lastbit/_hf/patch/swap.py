"""What every swap does: it keeps the record, tests itself once, and remembers a failed launch."""

import contextlib
import inspect
import itertools
import threading
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

import torch
from torch import Tensor

from lastbit._base.eager import body_of, wrappers
from lastbit._base.foreign import Foreign, Keywords
from lastbit._torch import state

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., object])

# An operator takes only plain values, so a compiled graph knows its swap by a token.
SWAPS: "weakref.WeakValueDictionary[str, Foreign]" = weakref.WeakValueDictionary()
_numbers = itertools.count()


class StaysEager(Exception):
    """The message is the reason."""


@dataclass
class Record:
    """What the swaps of one patch have done."""

    calls: dict[str, int] = field(default_factory=lambda: {"rope": 0, "gated_delta_rule": 0})
    eager: dict[str, list[str]] = field(default_factory=dict)
    replaced: dict[str, str] = field(default_factory=dict)
    warned: set[str] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def note(self, title: str, reason: str) -> None:
        with self.lock:
            if reason not in (reasons := self.eager.setdefault(title, [])):
                reasons.append(reason)

    def count(self, op: str) -> None:
        with self.lock:
            self.calls[op] += 1

    def warn_once(self, message: str) -> None:
        if message not in self.warned:
            warnings.warn(message, stacklevel=2)
            self.warned.add(message)


def title_of(function: object) -> str:
    """Such as "llama.apply_rotary_pos_emb"."""
    module = str(getattr(function, "__module__", "")).rpartition(".")[2].removeprefix("modeling_")
    return f"{module}.{getattr(function, '__qualname__', type(function).__name__)}"


def _held_by(function: object) -> Iterator[Foreign]:
    for wrapper in wrappers(function):
        yield wrapper
        for cell in getattr(wrapper, "__closure__", None) or ():
            with contextlib.suppress(ValueError):  # an empty cell
                yield cell.cell_contents


def _package_of(x: object) -> str:
    return str(getattr(x, "__module__", "")).partition(".")[0] if callable(x) else ""


def fla_within(function: object) -> Foreign:
    """FLA's function, if one of HF's calls it, and otherwise None."""
    return next((x for x in _held_by(function) if _package_of(x) == "fla"), None)


def package_within(function: object) -> str:
    """The package whose function one of HF's calls in place of its own body, if there is one."""
    if any(isinstance(x, torch.nn.Module) and "forward" in vars(x) for x in wrappers(function)):
        return "kernels"  # which wraps the function in a module, and has now replaced its work
    own = ("", "transformers", "kernels", "builtins", _package_of(body_of(function)))
    return next((x for x in map(_package_of, _held_by(function)) if x not in own), "")


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def while_tracing(function: Function) -> Function:
    """torch.compile runs `function` as it traces, and keeps only the result, as a constant."""
    marked: Function = torch.compiler.assume_constant_result(function)
    return marked


@while_tracing
def _exporting() -> bool:
    return state.exporting()


def mode_obstacle() -> str:
    """Why no kernel can run behind torch's back just now; empty if one can."""
    if state.transforming():
        return "a torch.func transform or forward-mode autograd is active"
    if torch.compiler.is_compiling():
        return "an exported program has to run without this patch" if _exporting() else ""
    if state.watching():
        return "a tracer or a dispatch mode is watching torch's operators"
    return ""


def tensor_obstacle(tensors: Iterable[Tensor]) -> str:
    """Why no kernel can be handed these tensors' memory; empty if one can."""
    for x in tensors:
        if type(x) is not Tensor and type(x) is not torch.nn.Parameter:
            return "an argument is of a subclass of Tensor"
        if not (x.is_cuda or x.is_cpu):
            return "an argument is on neither a CPU nor a CUDA device"
        if x.numel() == 0:
            return "an argument is empty"
    return ""


def _isolated(
    test: Callable[[], Result], device: torch.device, autocast: torch.dtype | None
) -> Result:
    """Runs `test` in a new thread, which has none of the caller's modes.

    The caller may be under inference mode, a checkpoint's hooks or a compiler's fake tensors. It
    may even be autograd's own worker, which is why the test's backward pass is not sent to that.
    """

    def run() -> Result:
        with (
            torch.autograd.set_multithreading_enabled(False),
            torch.autocast(device.type, autocast, enabled=autocast is not None),
            torch.cuda.device(device if device.type == "cuda" else -1),
        ):
            return test()

    with ThreadPoolExecutor(1, "lastbit-self-test") as pool:
        return pool.submit(run).result()


class Swap:
    """Stands in for one of HF's functions, in one model."""

    op: str

    def __init__(self, function: object, current: Callable[..., object], record: Record) -> None:
        self.body = body_of(function)
        self.current = current
        self.record = record
        self.title = title_of(self.body)
        self.__signature__ = inspect.signature(self.body)
        self.parameters = tuple(
            name
            for name, parameter in self.__signature__.parameters.items()
            if parameter.kind is parameter.POSITIONAL_OR_KEYWORD
        )
        self.retired = False
        self.failure = ""
        self.verdicts: dict[Hashable, Foreign] = {}
        self.token = str(next(_numbers))
        SWAPS[self.token] = self

    def __call__(self, *args: object, **keywords: object) -> object:
        if self.retired or len(args) > len(self.parameters):
            return self.current(*args, **keywords)
        return self.call(self.named(args, keywords))

    def named(self, args: Sequence[object], keywords: Mapping[str, object]) -> Keywords:
        # Old releases of torch compile neither `|` of dicts nor `zip` of unequal lengths.
        return {**{self.parameters[i]: x for i, x in enumerate(args)}, **keywords}

    def call(self, given: Keywords) -> Foreign:
        raise NotImplementedError

    def retire(self) -> None:
        """From now on, whoever still holds the swap gets what was there before it."""
        self.retired = True

    def tested(
        self,
        kind: Hashable,
        test: Callable[[], Result],
        device: torch.device,
        autocast: torch.dtype | None,
    ) -> Result:
        """The result of `test`, which runs once for each kind of call, or its StaysEager."""
        if kind not in self.verdicts:
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise StaysEager("its first call came while a CUDA graph was being captured")
            try:
                self.verdicts[kind] = _isolated(test, device, autocast)
            except StaysEager as refusal:
                self.verdicts[kind] = StaysEager(*refusal.args)  # without the frames' tensors
        verdict: Result = self.verdicts[kind]
        if isinstance(verdict, StaysEager):
            raise StaysEager(*verdict.args)
        return verdict

    def launch(self, kernel: Callable[..., Result], *args: object, count: bool = True) -> Result:
        try:
            result = kernel(*args)
        except torch.OutOfMemoryError:
            raise  # eager would need more, and the next call may fit
        except RuntimeError as error:
            self.failure = f"a launch failed, and is not tried again: {error}"
            self.record.note(self.title, self.failure)
            raise StaysEager(self.failure) from error
        if count:
            self.record.count(self.op)
        return result


@while_tracing
def note(token: str, reason: str) -> bool:
    SWAPS[token].record.note(SWAPS[token].title, reason)
    return True


@while_tracing
def warn_once(token: str, message: str) -> bool:
    SWAPS[token].record.warn_once(message)
    return True
