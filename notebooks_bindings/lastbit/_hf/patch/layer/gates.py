"""Stands in for the code that makes g and beta."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import Module

from lastbit import _core
from lastbit._base.foreign import Function
from lastbit._ops.gates.call import GateInputs, GateOptions, in_torch

from ..swap import StaysEager, title_of
from .modules import Prototype
from .op_swap import Launched, OpSwap, Policy
from .operators import Tensors


class Gates(OpSwap[GateOptions]):
    """For a layer whose source has the expressions that `rewrite` knows. Its tensors are a, b,
    A_log and dt_bias."""

    op = "gdn_gates"

    def __init__(self, forward: Function, policy: Policy, beta_factor: float) -> None:
        super().__init__(forward, policy)
        self.title, self.beta_factor = f"the gates in {title_of(forward)}", beta_factor

    def decay(self, a: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
        return -a_log.float().exp() * torch.nn.functional.softplus(a.float() + dt_bias)

    def beta(self, b: Tensor) -> Tensor:
        return b.sigmoid() if self.beta_factor == 1 else b.sigmoid() * self.beta_factor

    def inputs(self, *tensors: Tensor) -> GateInputs:
        return GateInputs(*tensors)

    def eager(self, *tensors: Tensor) -> Tensors:
        a, b, a_log, dt_bias = tensors
        return self.decay(a, a_log, dt_bias), self.beta(b)

    def axes(self, *tensors: Tensor) -> Sequence[str]:
        return "BT", "BT", "", ""

    def choices(self) -> Iterable[GateOptions]:
        return [GateOptions(beta_factor=self.beta_factor)]

    def formula(self, options: GateOptions, *tensors: Tensor) -> Tensors:
        return in_torch(self.inputs(*tensors), options)

    def kernel(self, options: GateOptions, *tensors: Tensor) -> Launched:
        return _core.gdn_gates(self.inputs(*tensors), options)


class ForgetGate:
    """KDA's module that makes g: a chain of projections, and then arithmetic on their result."""

    def __init__(self, module: Module) -> None:
        """Raises StaysEager for any other module."""
        self.prototype, self.children = Prototype(module), tuple(module._modules)
        if module._parameters.keys() != {"A_log", "dt_bias"} or not self.children:
            raise StaysEager("it has other parameters than A_log, dt_bias and its projections'")
        a_log, dt_bias = (
            torch.zeros(x.shape, device="cpu") for x in (module.A_log, module.dt_bias)
        )
        try:
            self.decay(dt_bias.reshape(1, 1, -1), a_log, dt_bias)
        except Exception as error:  # of the model's code, which may raise anything
            raise StaysEager(f"it does more than to chain its projections: {error}") from error

    def project(self, module: Module, x: Tensor) -> Tensor:
        for name in self.children:
            x = getattr(module, name)(x)
        return x

    def decay(self, a: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
        """The module's own code, with projections that end in `a`. The values before that have no
        elements, so the code cannot have used them for anything else."""
        values = [a.new_empty(*a.shape[:-1], 0) for _ in self.children] + [a]

        def projection(place: int) -> Callable[[Tensor], Tensor]:
            def call(x: Tensor) -> Tensor:
                if x is not values[place]:
                    raise ValueError(f"{self.children[place]} gets another input")
                return values[place + 1]

            return call

        members = {name: projection(place) for place, name in enumerate(self.children)}
        return self.prototype.run({**members, "A_log": a_log, "dt_bias": dt_bias}, values[0])


class ChannelGates(Gates):
    """For a layer that takes g from a `ForgetGate`."""

    def __init__(
        self, forward: Function, policy: Policy, beta_factor: float, module: ForgetGate
    ) -> None:
        super().__init__(forward, policy, beta_factor)
        self.module = module

    def decay(self, a: Tensor, a_log: Tensor, dt_bias: Tensor) -> Tensor:
        return self.module.decay(a, a_log, dt_bias)

    def inputs(self, *tensors: Tensor) -> GateInputs:
        a, b, a_log, dt_bias = tensors
        return GateInputs(a.unflatten(-1, (b.shape[-1], -1)), b, a_log.flatten(), dt_bias)

    def choices(self) -> Iterable[GateOptions]:
        for bound in (None, *self.module.prototype.numbers()):
            for softplus in _core.choices["softplus"]:
                yield GateOptions(softplus, bound, self.beta_factor)
