"""Says where the reading of a config rests on a guess. Each message starts with the key."""

import re
from collections.abc import Iterator, Mapping

from .families import RARE_KEYS, UNKNOWN, USUAL_KEYS
from .hf_config import TextModel

_SHARE = "partial_rotary_factor"
_ABOUT_ROPE = re.compile("(^|_)(m?rope|rotary)")
_SECOND_THETAS = {key for key in RARE_KEYS if key.endswith(("_theta", "_freq"))}


def guesses(
    written: TextModel,
    filled: TextModel,
    given: Mapping[str, float],
    width: int,
    layer_type: str | None,
    layout: str | None,
) -> Iterator[str]:
    """`filled` has the class's defaults too, and `given` holds the layer type's parameters."""
    if written.family is UNKNOWN:
        yield from _about_an_unknown_model(written, given, layer_type, layout)
        return
    fields, family = filled.fields, filled.family
    if family.fp64_angles:
        yield "model_type: this family computes its angles in FP64, and lastbit in FP32"
    own_share = family.defaults.keys() & {_SHARE}
    for key in sorted(written.nulls & {*family.names.values(), *family.reads, *own_share}):
        yield f"{key}: got null, and taken as its default, which transformers may not do"
    usual = family.defaults.get("rope_parameters", {}).get(layer_type) or family.defaults
    kind = given.get("rope_type", given.get("type", "default"))
    share = 1 if family.always_whole and kind == "default" else given.get(_SHARE, 1)
    by_layer = written.fields.get("rope_parameters")
    saved = by_layer.get(layer_type) if isinstance(by_layer, Mapping) else None
    unsaved_layer = not saved and usual is not family.defaults
    if "qk_rope_head_dim" in fields:
        head = width if "head_dim" in family.ignores else fields.get("head_dim", width)
        odd = head not in (width, family.defaults.get("head_dim", width))
        odd = odd or share not in (1, usual.get(_SHARE))
        odd = odd or (unsaved_layer and width != family.defaults.get("qk_rope_head_dim"))
        # Mistral 4 narrows its heads only through the partial factor of a scaled rope_parameters.
        unfilled = "rope_scaling" in fields or (written.built and _SHARE not in (by_layer or ()))
        whole = filled.model_type == "mistral4" and (kind == "default" or unfilled)
        if whole or (odd and (head is None or int(head * share) != width)):
            yield (
                f"qk_rope_head_dim: taken as the rotated width, though head_dim and {_SHARE} "
                "give another, which transformers may use"
            )
    if filled.model_type == "step3p5" and _SHARE in fields and _SHARE not in (saved or ()):
        yield f"{_SHARE}: taken from the top level, where transformers reads it only with scaling"
    if by_layer is not None and unsaved_layer:
        yield "rope_parameters: got one set for all layer types, which releases read in other ways"
    if usual.get(_SHARE, 1) != 1 and _SHARE not in (saved or given):
        yield f"{_SHARE}: missing from rope_parameters, where transformers has a default of its own"


def _about_an_unknown_model(
    model: TextModel, given: Mapping[str, float], layer_type: str | None, layout: str | None
) -> Iterator[str]:
    if model.model_type and layout is None:
        yield (
            f"model_type: got {model.model_type!r:.80}, which lastbit does not know, so its tables "
            "are taken to be laid out as Llama's; pass layout= to say how they are"
        )
    read = {*USUAL_KEYS, *RARE_KEYS, "layer_rope_theta"} - _SECOND_THETAS
    thetas = [key for key in _SECOND_THETAS if key in model.fields]
    if layer_type and any(model.fields[key] == given["rope_theta"] for key in thetas):
        read |= _SECOND_THETAS
    elif layer_type in ("full_attention", "main"):
        read |= {key for key in thetas if not key.startswith("global")}
    if unread := [key for key in model.fields if _ABOUT_ROPE.search(str(key)) and key not in read]:
        yield f"{', '.join(unread)}: not read for this model_type and layer_type"
    if given["rope_theta"] == 1e4 and not re.search("theta|_base", str(model.fields)):
        yield "rope_theta: missing, and taken as 10000"
