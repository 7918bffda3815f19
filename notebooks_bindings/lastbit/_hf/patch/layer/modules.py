"""Runs a small module's own `forward` on other parameters, and tells when a call may skip it."""

from collections.abc import Callable, Mapping
from types import FunctionType

from torch import Tensor
from torch.nn import Module
from torch.nn.modules import module as torch_module

from lastbit._base.foreign import Foreign

from .source import codes_in

_OF_EVERY_MODULE = vars(Module()).keys() - {"training"}
_PLAIN = (bool, int, float, str, type(None))


def _names_read_by(kind: type) -> set[str]:
    methods = [
        x
        for owner in kind.__mro__
        if owner not in (Module, object)
        for name, x in vars(owner).items()
        if isinstance(x, FunctionType) and name != "__init__"
    ]
    return {name for x in methods for code in codes_in(x.__code__) for name in code.co_names}


class Prototype:
    """A module as it was when the model was patched, without its parameters and children."""

    def __init__(self, module: Module) -> None:
        self.kind = type(module)
        self.forward = self.kind.forward
        self.attributes = {k: x for k, x in vars(module).items() if k not in _OF_EVERY_MODULE}
        names = _names_read_by(self.kind)
        read = [(name, x) for name, x in self.attributes.items() if name in names]
        self.settings = tuple(x for x in read if isinstance(x[1], _PLAIN))
        """The plain attributes that its code reads, such as an epsilon."""
        self.objects = tuple(x for x in read if not isinstance(x[1], _PLAIN))
        self.key = (self.kind, self.settings, *[id(x) for _, x in self.objects])
        """Modules with one key compute the same function of their parameters."""

    def numbers(self) -> list[float]:
        return [x for _, x in self.settings if isinstance(x, float)]

    def describes(self, module: Module) -> bool:
        same = [getattr(module, name, None) == x for name, x in self.settings]
        return all(same + [getattr(module, name, None) is x for name, x in self.objects])

    def run(
        self, members: Mapping[str, Tensor | Callable[[Tensor], Tensor]], *arguments: Tensor
    ) -> Foreign:
        """`forward`, with these parameters and children. torch.compile cannot trace this."""
        stand_in = object.__new__(self.kind)
        vars(stand_in).update(self.attributes, _parameters={}, _buffers={}, _modules={}, **members)
        return self.forward(stand_in, *arguments)


def is_watched(module: Module) -> bool:
    """Whether a call of the module runs anything besides its class's `forward`."""
    return bool(
        "forward" in module.__dict__
        or module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )
