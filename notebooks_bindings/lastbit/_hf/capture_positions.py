"""Turns a captured call of RoPE into one of `rope_positions`, by the origin of its tables."""

import inspect
import json
import warnings
from collections.abc import Iterable
from contextlib import ExitStack

from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakTensorKeyDictionary

from lastbit._base.compare import compare
from lastbit._base.foreign import Foreign, Keywords
from lastbit._evidence.case_file import Case, captured_recipe, with_recipe
from lastbit._ops.positions.call import rope_positions
from lastbit._ops.rope.call import rope

_CLOSE = 0.01
"""The relative error that tells other roundings from other angles."""


class TableOrigins:
    """Remembers the positions and the config from which each of a model's tables was made."""

    def __init__(self) -> None:
        self.of_table = WeakTensorKeyDictionary()

    def watch(self, model: Module, undo: ExitStack) -> None:
        for module in model.modules():
            makes_tables = any(name.endswith("inv_freq") for name in module._buffers)
            if makes_tables and hasattr(getattr(module, "config", None), "to_json_string"):
                undo.enter_context(module.register_forward_hook(self._note, with_kwargs=True))

    def _note(self, module: Module, args: Foreign, keywords: Keywords, tables: Foreign) -> None:
        given = inspect.signature(module.forward).bind(*args, **keywords).arguments
        positions, layer_type = given.get("position_ids"), given.get("layer_type")
        if isinstance(tables, tuple) and isinstance(positions, Tensor):
            inv_freq = module._buffers.get(f"{layer_type}_inv_freq" if layer_type else "inv_freq")
            self.of_table[tables[0]] = {
                "position_ids": positions.to("cpu", copy=True),
                "config": json.loads(module.config.to_json_string(use_diff=False)),
                "inv_freq": None if inv_freq is None else inv_freq.float().cpu(),
                "layer_type": layer_type,
            }

    def case(self, case: Case, arguments: Iterable[object]) -> tuple[Keywords, Keywords] | None:
        """Inputs and notes, from a case of RoPE and the arguments of its call. None if the origin
        of its tables is not known."""
        tables = [x for x in arguments if isinstance(x, Tensor) and x in self.of_table]
        if not tables:
            return None
        inputs = {name: case.inputs[name] for name in ("q", "k", "unsqueeze_dim")}
        inputs |= self.of_table[tables[0]]
        try:
            recipe = captured_recipe(case) or {}
            by_tables = rope(**with_recipe(case.inputs, recipe))[0]
            recipe.pop("halved", None)  # it describes a stored table
            if compare(rope_positions(**inputs, **recipe)[0], by_tables).rel_l2_error < _CLOSE:
                return inputs, {"recipe": recipe}
            reason = "the model's tables have other angles than its config gives"
        except (TypeError, ValueError) as error:
            reason = str(error)
        warnings.warn(f"lastbit.capture leaves out rope_positions: {reason}", stacklevel=1)
        return None
