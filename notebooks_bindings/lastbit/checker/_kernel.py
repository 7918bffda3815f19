"""Calls a kernel on one trial, and turns whatever it does into an outcome."""

import dis
import functools
import importlib.util
import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, Protocol

import numpy as np

from lastbit._base.arrays import (
    FLOAT_DTYPES,
    Array,
    Device,
    is_tensor,
    numpy_dtype,
    to_numpy,
    to_torch,
)
from lastbit._base.foreign import Fields, Function
from lastbit._base.profiles import parity_unwarned

from . import _layouts
from ._contract import one_of
from ._op import Op, WrongReturnError
from ._trial import GRADIENT, UPSTREAM, Arrays, Outcome, Trial

DECLARATION = "_lastbit_declaration"
"""The attribute in which `declare` keeps a function's op and options."""
SETUP = "_lastbit_setup"
"""The attribute in which an adapter keeps a function that loads its library."""
MAX_ERROR_LENGTH = 300
_BULK = 2**16


class Description(NamedTuple):
    """What is known of a kernel before it is called."""

    name: str
    parameters: tuple[str, ...]
    op: str | None
    declaration: Fields
    sees_every_input: bool = True
    """A C function overlooks a field or a stride that it does not know, and so cannot refuse it."""


class Handling(NamedTuple):
    """The keywords of `check` that say how to call a kernel, and are no part of its contract."""

    arrays: str | None = None
    device: Device | str | None = None
    timeout: float | None = None


class Reply(NamedTuple):
    """An `Outcome` without its trial, which the caller has already."""

    results: Arrays
    problem: str = ""
    error: str = ""
    overwritten: tuple[str, ...] = ()
    overrun: tuple[str, ...] = ()
    accident: bool = False


class Host(Protocol):
    """The process in which a kernel lives: this one, or a child."""

    description: Description

    def prepare(self, op: Op, handling: Handling) -> str | None:
        """Comes before any call. Returns the torch device, or None for NumPy."""

    def call(self, trial: Trial) -> Reply: ...


class Kernel:
    """A kernel as an op under a contract."""

    def __init__(self, op: Op, host: Host, handling: Handling) -> None:
        self.op = op
        self.name = host.description.name
        self.parameters = host.description.parameters
        self.handling = handling
        self.device = host.prepare(op, handling)
        self._host = host

    def call(self, trial: Trial) -> Outcome:
        """One call. Whatever goes wrong in it is part of the outcome."""
        return Outcome(trial, **self._host.call(trial)._asdict())


def without_bulk(op: Op, outcome: Outcome) -> Outcome:
    """Outcomes are kept to the end, so one that is far larger than its truth keeps no arrays."""
    for name, x in outcome.results.items():
        large = x.size > max(_BULK, outcome.trial.elements)
        wanted: Array = op.reference(outcome.trial).truth.get(name, x) if large else x
        if x.size > 4 * wanted.size:
            error = f"{name} has the shape {list(x.shape)}, not {list(wanted.shape)}"
            return Outcome(outcome.trial, problem="wrong shape", error=error)
    return outcome


def parameters_of(fn: Function) -> tuple[str, ...]:
    try:
        return tuple(inspect.signature(fn).parameters)
    except (TypeError, ValueError):  # a compiled function may have no signature
        return ()


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")[:MAX_ERROR_LENGTH]


def _is_accident(error: BaseException) -> bool:
    """An error is meant if a `raise` or `assert` made it, or if it has a type that refuses."""
    last = error.__traceback__
    while last and last.tb_next:
        last = last.tb_next
    if last is None or isinstance(error, TypeError | ValueError | NotImplementedError):
        return False
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] != "RAISE_VARARGS"


def _device(handling: Handling) -> str | None:
    name, arrays = "cpu" if handling.device is None else str(handling.device), handling.arrays
    if arrays is None:
        arrays = "torch" if name != "cpu" or importlib.util.find_spec("torch") else "numpy"
    if one_of("arrays", arrays, ("torch", "numpy")) == "numpy":
        one_of("device", name, ["cpu"])
        return None
    if reason := _why_unusable(name):
        raise ValueError(f"device: got {name!r}, wanted one that torch can use ({reason})")
    return name


def _why_unusable(device: str) -> str:
    import torch

    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        return str(error).splitlines()[0]
    return ""


def _values(x: Array) -> Array:
    """An array of any library as a new NumPy array, in this machine's byte order."""
    try:
        array = to_numpy(x)
    except (TypeError, ValueError, RuntimeError):
        # NumPy cannot see MLX's BF16 or CuPy's memory. Python's floats hold any of their values.
        return np.array(x.tolist(), numpy_dtype(str(x.dtype).rpartition(".")[2]))
    return array.astype(array.dtype.newbyteorder("="), order="C")


def _result(name: str, x: object) -> Array:
    got = type(x).__name__
    if hasattr(x, "shape"):
        try:
            array = _values(x)
        except Exception as error:  # a foreign type may raise anything
            got = f"a {got} that cannot be read ({one_line(error)})"
        else:
            if array.dtype.name in FLOAT_DTYPES:
                return array
            got = array.dtype.name
    raise WrongReturnError(f"{name}: got {got}, wanted an array of floats")


class ThisProcess:
    """The host of a kernel that is called directly."""

    _device_is_lost = False

    def __init__(self, fn: Function) -> None:
        op, declaration = getattr(fn, DECLARATION, (None, {}))
        name = str(getattr(fn, "__name__", type(fn).__name__))
        self.description = Description(name, parameters_of(fn), op, declaration)

        getattr(fn, SETUP, lambda: None)()

        @functools.wraps(fn, assigned=(), updated=())
        def with_known_arrays(*arguments: object, **options: object) -> object:
            return self._known(fn(*arguments, **options))

        self._fn: Function = with_known_arrays

    def prepare(self, op: Op, handling: Handling) -> str | None:
        self._op, self._device = op, _device(handling)
        return self._device

    def call(self, trial: Trial) -> Reply:
        if self._device_is_lost:
            return Reply({}, "not run", "the device is unusable; isolate=True would go on")
        try:
            with parity_unwarned(), self._autograd(trial.backward):
                reply = self._far(trial) if trial.layout == "far" else self._near(trial)
            copies = {name: _result(name, x) for name, x in reply.results.items() if x is not None}
            return reply._replace(results=self._op.tidy(trial, copies))
        except WrongReturnError as error:
            reply = Reply({}, "wrong return", str(error))
        except (Exception, SystemExit) as error:
            reply = Reply({}, "raises", one_line(error), accident=_is_accident(error))
        # After a CUDA fault, every later call in the process fails too.
        if fault := self._device and _why_unusable(self._device):
            self._device_is_lost = True
            return Reply({}, "device fault", fault)
        return reply

    def _known(self, returned: object) -> object:
        """Another library's arrays as the kind that the kernel takes, which the op can cut, join
        and hand back to it."""
        if isinstance(returned, tuple | list):
            return tuple(map(self._known, returned))
        if not hasattr(returned, "shape") or is_tensor(returned) or type(returned) is np.ndarray:
            return returned
        array = _result("a result", returned)
        return array if self._device is None else to_torch(array, self._device)

    def _autograd(self, wanted: bool) -> AbstractContextManager[object]:
        if self._device is None:
            return nullcontext()
        import torch

        # Leaving inference mode, in which the check itself may run, also turns gradients on.
        context: AbstractContextManager[object] = (
            torch.inference_mode(False) if wanted else torch.no_grad()
        )
        return context

    def _near(self, trial: Trial) -> Reply:
        placed = {
            name: _layouts.place(x, self._op.layout_of(trial, name), self._device)
            for name, x in trial.inputs.items()
            if isinstance(x, np.ndarray)
        }
        arguments = trial.inputs | {name: x.array for name, x in placed.items()}
        if trial.backward:
            results = self._with_gradients(arguments, trial)
        else:
            results = self._op.invoke(self._fn, arguments, trial)
        changes = {name: x.changes() for name, x in placed.items()}
        return Reply(
            results,
            overwritten=tuple(name for name, changed in changes.items() if changed.inside),
            overrun=tuple(name for name, changed in changes.items() if changed.outside),
        )

    def _far(self, trial: Trial) -> Reply:
        """The case as the last rows of a batch whose largest array passes 2^31 elements."""
        if "state_indices" in trial.inputs:
            return self._far_in_pool(trial)
        arrays = {
            name: x
            for name, x in trial.inputs.items()
            if isinstance(x, np.ndarray) and self._op.layout_of(trial, name) == "far"
        }
        rows = -(-_layouts.FAR // max(x[0].size for x in arrays.values()))
        far = {name: _layouts.behind_zeros(x, rows, self._device) for name, x in arrays.items()}
        results = self._op.invoke(self._fn, trial.inputs | far, trial)
        return Reply({name: x if x is None else x[rows:] for name, x in results.items()})

    def _far_in_pool(self, trial: Trial) -> Reply:
        """The case's states as the last slots of a pool that passes 2^31 elements."""
        (name,) = self._op.writes(trial)
        pool = trial.inputs[name]
        slots = -(-_layouts.FAR // pool[0].size)
        inputs = trial.inputs | {"state_indices": trial.inputs["state_indices"] + slots}
        arguments = inputs | {
            key: _layouts.place(x, "dense", self._device).array
            for key, x in inputs.items()
            if isinstance(x, np.ndarray)
        }
        arguments[name] = _layouts.behind_zeros(pool, slots, self._device)
        results = self._op.invoke(self._fn, arguments, trial)
        return Reply(results | {"final_state": results["final_state"][slots:]})

    def _with_gradients(self, arguments: Arrays, trial: Trial) -> Arrays:
        import torch

        upstream = {
            name.removeprefix(UPSTREAM): arguments.pop(name)
            for name in trial.inputs
            if name.startswith(UPSTREAM)
        }
        leaves = {
            name: arguments[name].detach().requires_grad_()
            for name in self._op.differentiable
            if arguments.get(name) is not None
        }
        # Clones, since autograd forbids an in-place kernel to write to a leaf.
        clones = {name: x.clone() for name, x in leaves.items()}
        results = self._op.invoke(self._fn, arguments | clones, trial)
        tracked = [name for name in upstream if getattr(results[name], "requires_grad", False)]
        if not tracked:
            raise WrongReturnError("the results carry no gradient")
        gradients = torch.autograd.grad(
            [results[name] for name in tracked],
            list(leaves.values()),
            [upstream[name].to(results[name].dtype) for name in tracked],
            allow_unused=True,
        )
        if gradients[0] is None:
            raise WrongReturnError(f"no gradient reaches {next(iter(leaves))}")
        return results | {GRADIENT + name: x for name, x in zip(leaves, gradients, strict=True)}
