from collections.abc import Callable
from dataclasses import dataclass, field

import torch

import lastbit as lb
from lastbit.checker._judge import MISHAP


@dataclass
class Specimen:
    op: str
    name: str
    fn: Callable
    faults: tuple = ()
    """What the verdict should name: for each fault a kind, or "kind: name"."""
    options: dict = field(default_factory=dict)

    def __str__(self):
        return f"{self.op}-{self.name}"

    def check(self, **options):
        options = {"save_to": False, "progress": False} | options | self.options
        verdict = lb.check(self.op, self.fn, **options)
        assert not any(note.startswith(MISHAP) for note in verdict.notes), verdict
        return verdict

    def unnamed(self, verdict):
        found = {name for f in verdict.findings for name in (f.kind, f"{f.kind}: {f.name}")}
        return [fault for fault in self.faults if fault not in found]


def specimens_of(op):
    """A function that makes the op's specimens."""
    return lambda name, fn, *faults, **options: Specimen(op, name, fn, faults, options)


def through(x, dtype):
    return x.to(dtype).to(x.dtype)


def chopped(x, bits):
    """FP32 values cut toward zero to so many significant bits; a NaN stays one."""
    kept = x.detach().contiguous().view(torch.int32) & -(1 << 24 - bits)
    return torch.where(x.isfinite(), x + (kept.view(torch.float32) - x.detach()), x)


def unguarded_bfloat16(x):
    """Rounds to nearest even by adding and masking, which carries a full NaN into the sign."""
    bits = x.detach().contiguous().view(torch.int32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).to(torch.int16).view(torch.bfloat16)


def as_if_dense(x):
    """What a kernel that ignores strides reads."""
    return x.as_strided(x.shape, torch.empty(x.shape, device="meta").stride())


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, change):
        ctx.change = change
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return ctx.change(grad), None


def with_gradient(x, change):
    """x, with its gradient passed through `change`."""
    return _Backward.apply(x, change) if x is not None and x.requires_grad else x


def flickering(x, calls, every):
    """x with the last bit of one element flipped, on some calls."""
    if next(calls) % every == 0 and not x.requires_grad:
        x = x.contiguous().clone()
        x.view(torch.int16).view(-1)[0] ^= 1
    return x
