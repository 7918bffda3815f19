"""The ways in which HF's RoPE functions are called, each written in terms of one rotation.

A form takes `rotate(q, k, cos, sin) -> (q, k)` and then the call's tensors, by their roles.
"""

import inspect
from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

Rotated: TypeAlias = tuple[Tensor, ...]
Rotate: TypeAlias = Callable[[Tensor, Tensor | None, Tensor, Tensor], Rotated]

ROLES = {
    **dict.fromkeys(("q", "xq", "query", "query_layer", "x", "tensor", "hidden_states"), "q"),
    **dict.fromkeys(("k", "xk", "key", "key_layer"), "k"),
    **dict.fromkeys(("v", "value_layer"), "v"),
    **dict.fromkeys(("freqs_cis", "freqs_ci"), "turns"),
    "cos": "cos",
    "sin": "sin",
    "position_ids": "positions",
    "sinusoidal_pos": "sin_cos",
    "relative_position_embeddings": "cos_sin",
}
ROTATED = ("q", "k", "v")


def pair(rotate: Rotate, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Rotated:
    return rotate(q, k, cos, sin)


def single(rotate: Rotate, q: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """one tensor"""
    return rotate(q, None, cos, sin)[0]


def complex_table(rotate: Rotate, q: Tensor, k: Tensor, turns: Tensor) -> Rotated:
    """cos and sin are the parts of a complex table"""
    return rotate(q, k, turns.real, turns.imag)


def after_prefix(rotate: Rotate, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Rotated:
    """the first tokens, which have no table rows, pass through"""
    sizes = (q.shape[-2] - cos.shape[-2], cos.shape[-2])
    (q_prefix, q), (k_prefix, k) = q.split(sizes, -2), k.split(sizes, -2)
    q, k = rotate(q, k, cos, sin)
    return torch.cat((q_prefix, q), -2), torch.cat((k_prefix, k), -2)


def before_suffix(rotate: Rotate, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Rotated:
    """k's last tokens, which have no table rows, pass through"""
    q, turned = rotate(q, k[..., : cos.shape[-2], :], cos, sin)
    return q, torch.cat((turned, k[..., cos.shape[-2] :, :]), -2)


def short_query(rotate: Rotate, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> Rotated:
    """q is shorter than k, and takes the tables' last rows"""
    last = (table[..., -q.shape[-2] :, :] for table in (cos, sin))
    return single(rotate, q, *last), single(rotate, k, cos, sin)


def gathered(
    rotate: Rotate, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, positions: Tensor
) -> Rotated:
    """the tables' rows are picked by position"""
    return rotate(q, k, cos[positions], sin[positions])


def gathered_with_v(
    rotate: Rotate, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor, positions: Tensor
) -> Rotated:
    """the tables' rows are picked by position, and v turns too"""
    cos, sin = cos[positions], sin[positions]
    return *rotate(q, k, cos, sin), single(rotate, v, cos, sin)


def joined_table(rotate: Rotate, q: Tensor, k: Tensor, sin_cos: Tensor) -> Rotated:
    """sin and cos are the halves of one table"""
    sin, cos = sin_cos.chunk(2, -1)
    return rotate(q, k, cos, sin)


def joined_table_with_v(
    rotate: Rotate, q: Tensor, k: Tensor, v: Tensor, sin_cos: Tensor
) -> Rotated:
    """sin and cos are the halves of one table, and v turns too"""
    sin, cos = sin_cos.chunk(2, -1)
    return *rotate(q, k, cos, sin), single(rotate, v, cos, sin)


def flat_heads(rotate: Rotate, q: Tensor, cos_sin: Tensor) -> Tensor:
    """one tensor [B, T, H * D]; cos and sin are stacked in one table"""
    cos, sin = (cos_sin[i, : q.shape[1], 0, 0] for i in (0, 1))
    return single(rotate, q.unflatten(-1, (-1, cos.shape[-1])), cos, sin).flatten(-2)


_ALL: tuple[Callable[..., Tensor | Rotated], ...] = (
    pair,
    single,
    complex_table,
    after_prefix,
    before_suffix,
    short_query,
    gathered,
    gathered_with_v,
    joined_table,
    joined_table_with_v,
    flat_heads,
)
FORMS = {form.__name__: form for form in _ALL}
NEEDS = {name: tuple(inspect.signature(form).parameters)[1:] for name, form in FORMS.items()}


def fitting(roles: set[str | None]) -> list[str]:
    """The forms that a call with these tensors could have. Some releases pass unused positions."""
    return [name for name, needs in NEEDS.items() if {*needs} in (roles, roles - {"positions"})]
