"""Finds the kernel that a user names or hands over, and gives it a process to run in."""

import functools
import importlib
import importlib.util
import pickle
import re
import sys
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import TypeAlias, TypeGuard

from lastbit._base.foreign import Function

from ._c_function import CFunction
from ._child.parent import Child
from ._kernel import Host, ThisProcess, one_line

Source: TypeAlias = Function | str | Child
"""A kernel, its name as the command takes it, or a child that has loaded it already."""

_ADAPTERS = "lastbit.checker.adapters"
_SHARED_LIBRARY = re.compile(r"(.+\.(?:dylib|so(?:\.\d+)*)):(\w+)")


def _is_adapter(text: str) -> bool:
    return text in importlib.import_module(_ADAPTERS).__all__


def names_a_kernel(exact: object) -> TypeGuard[Source]:
    """As opposed to a flag or a recipe."""
    return (":" in exact or _is_adapter(exact)) if isinstance(exact, str) else callable(exact)


def hosted(name: str, fn: Source, *, isolate: bool) -> AbstractContextManager[Host]:
    """A host for the argument `name`. A kernel that is given as text always runs in a child."""
    if isinstance(fn, Child):
        return nullcontext(fn)
    if isinstance(fn, str):
        return child_for(fn)
    if not callable(fn):
        raise TypeError(f"{name}: got {type(fn).__name__}, wanted a function")
    if not isolate:
        return nullcontext(ThisProcess(fn))
    try:
        pickled = _pickled(fn)
    except Exception as error:  # the user's objects may raise anything
        raise TypeError(
            f"{name}: got one that cannot be sent to a child process ({one_line(error)}), "
            "wanted one that can be pickled, or text such as 'file.py:function'"
        ) from None
    return Child(functools.partial(_unpickled, name, pickled))


def child_for(text: str) -> Child:
    return Child(functools.partial(_named, text))


def _pickled(fn: Function) -> bytes:
    """cloudpickle sends a lambda or a notebook's function whole, and any other by its name. That
    fails for a module that was made by hand or loaded from a path, so such a one goes whole too."""
    import cloudpickle

    module = sys.modules.get(getattr(fn, "__module__", None) or "")
    package = module.__name__.partition(".")[0] if module else "__main__"
    if package == "__main__" or any(finder.find_spec(package, None) for finder in sys.meta_path):
        return bytes(cloudpickle.dumps(fn))
    cloudpickle.register_pickle_by_value(module)
    try:
        return bytes(cloudpickle.dumps(fn))
    finally:
        cloudpickle.unregister_pickle_by_value(module)


def _unpickled(name: str, pickled: bytes) -> Host:
    try:
        return ThisProcess(pickle.loads(pickled))
    except Exception as error:
        raise ImportError(
            f"{name}: got one that a child process cannot load ({one_line(error)}), "
            "wanted one whose modules can be imported"
        ) from None


def _named(text: str) -> Host:
    if in_c := _SHARED_LIBRARY.fullmatch(text):
        return CFunction(*in_c.groups())
    return ThisProcess(load(text))


def load(text: str) -> Function:
    """The kernel of an adapter's name, module:function or file.py:function."""
    if _is_adapter(text):
        text = f"{_ADAPTERS}:{text}"
    if not all(text.rpartition(":")):
        raise ValueError(
            f"kernel: got {text!r}, wanted module:function, file.py:function, library.so:symbol "
            "or an adapter's name"
        )
    fn = attribute("kernel", text)
    if not callable(fn):
        raise TypeError(f"kernel: got the {type(fn).__name__} {text!r}, wanted a function")
    return fn


def attribute(argument: str, text: str) -> object:
    """What module:name or file.py:name stands for."""
    source, _, name = text.rpartition(":")
    try:
        return functools.reduce(getattr, name.split("."), _module(source))
    except (Exception, SystemExit) as error:  # the user's module may raise anything
        raise ImportError(
            f"{argument}: got {text!r}, wanted one that loads ({one_line(error)})"
        ) from None


def _module(source: str) -> ModuleType:
    if not source.endswith(".py"):
        sys.path.insert(0, str(Path.cwd()))
        return importlib.import_module(source)
    path = Path(source).resolve()
    sys.path.insert(0, str(path.parent))
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(path.stem, module)
    spec.loader.exec_module(module)
    return module
