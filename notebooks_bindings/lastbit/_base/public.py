"""Keeps private names out of what `dir()`, `help()` and tracebacks say about the public ones."""

import inspect
import re
import sys


def publish(module_name: str) -> None:
    """Makes a module show its `__all__` and nothing else, and likewise the modules in that."""
    namespace = vars(sys.modules[module_name])
    names = namespace["__all__"]
    namespace["__dir__"] = lambda: sorted(names)
    for member in (namespace[name] for name in names if name in namespace):
        if inspect.ismodule(member):
            publish(member.__name__)
        else:
            adopt(member, module_name)


def adopt(member: object, module_name: str) -> None:
    """Moves a function, or a class and its methods, from a private module to a public one.

    A function's signature is shown without its types. `help()` would spell out each alias, with the
    private modules that define it, over many lines. Type checkers still read the source.
    """
    if not re.match(r"lastbit.*\._", member.__module__ or ""):
        return
    member.__module__ = module_name
    if inspect.isclass(member):
        for method in filter(inspect.isfunction, vars(member).values()):
            adopt(method, module_name)
    elif inspect.isfunction(member):
        parameters = inspect.signature(member).parameters.values()
        bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        vars(member)["__signature__"] = inspect.Signature(bare)
