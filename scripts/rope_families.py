"""Writes lastbit/_ops/tables/families.json by probing the installed transformers.

A config.json leaves out whatever equals its class's default, and says nothing of how the class
lays out its tables. The file keeps those facts, so that no config needs transformers to be read.
"""

import dataclasses
import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests" / "python"))

import hf_rotary  # noqa: E402

SIZES = (
    "hidden_size",
    "num_attention_heads",
    "head_dim",
    "qk_rope_head_dim",
    "max_position_embeddings",
    "original_max_position_embeddings",
)
# Their angles follow image coordinates, time stamps or an M-RoPE order that no other model has.
OWN_POSITIONS = {
    "cohere_compass_text",
    "efficientloftr",
    "eomt_dinov3",
    "ernie4_5_vl_moe_text",
    "hunyuan_vl_text",
    "llama4_vision_model",
    "musicflamingo",
    "neomme",
}
MARKS = {"rope_theta": 12345.0, "partial_rotary_factor": 0.75}


def defaults(config_class: Any) -> dict[str, Any]:
    fields = {field.name: field.default for field in dataclasses.fields(config_class)}
    sizes = {key: fields.get(config_class.attribute_map.get(key, key)) for key in SIZES}
    found = {key: size for key, size in sizes.items() if isinstance(size, int)}
    if "rope_parameters" not in fields:
        return {**found, "rope_theta": fields["rope_theta"]}
    usual = config_class().rope_parameters
    if "rope_type" not in usual:
        return {**found, "rope_parameters": usual}
    sections = {key: usual[key] for key in usual.keys() & {"mrope_section"}}
    bare = config_class(rope_parameters={"rope_type": "default", **sections}).rope_parameters
    found |= {key: bare[key] for key in MARKS if key in bare}
    # What a class fills in only when it is given no parameters at all, and then lets nothing beat.
    marked = config_class(**MARKS).rope_parameters
    fixed = {key: value for key, value in usual.items() if marked[key] == value}
    if usual != bare:
        found["rope_parameters"] = fixed
    return found


def probed(config_class: Any, rotary_class: Any, partial: float) -> tuple[Any, str | None]:
    """A rotary embedding of the default type, and one of its layer types."""
    config = config_class()
    if hasattr(config, "rope_parameters"):
        given = config.rope_parameters
        for parameters in [given] if "rope_type" in given else given.values():
            parameters.update(rope_type="default", partial_rotary_factor=partial)
    module = rotary_class(config)
    return module, hf_rotary.layer_types(module)[0]


def behaviour(config_class: Any, rotary_class: Any) -> dict[str, Any]:
    halved = len(hf_rotary.inv_freq(*probed(config_class, rotary_class, 0.5)))
    module, layer_type = probed(config_class, rotary_class, 1.0)
    pairs = len(hf_rotary.inv_freq(module, layer_type))
    found: dict[str, Any] = {"always_whole": True} if halved == pairs else {}
    positions = torch.ones(1, 1)
    if hasattr(module, "mrope_section"):
        found["mrope_section"] = module.mrope_section
        module.mrope_section = [pairs - 4, 2, 2]
        positions = torch.tensor([1, 0, 0]).reshape(3, 1, 1)
    sin = hf_rotary.tables(module, positions, layer_type=layer_type)[1].flatten()
    if len(sin) == pairs:
        found["layout"] = "pair"
    elif sin[0] == sin[1]:
        found["layout"] = "adjacent"
    if hasattr(module, "mrope_section"):
        found["mrope"] = "interleaved" if sin[2] == 0 else "blocks"
    return found


def describe(config_class: Any, rotary_class: Any) -> dict[str, Any]:
    if config_class.model_type in OWN_POSITIONS:
        return {"own_positions": True}
    names = {key: name for key, name in config_class.attribute_map.items() if key in SIZES}
    family = {"defaults": defaults(config_class), **behaviour(config_class, rotary_class)}
    return {**family, "names": names} if names else family


def survey() -> dict[str, Any]:
    table: dict[str, Any] = {name: {"own_positions": True} for name in OWN_POSITIONS}
    for folder in hf_rotary.folders():
        for config_class in hf_rotary.classes_of(folder, "configuration"):
            if getattr(config_class, "default_rope_type", None) == "axial":
                table[config_class.model_type] = {"own_positions": True}
        for model_type, classes in hf_rotary.families(folder).items():
            table[model_type] = describe(*classes)
    for model_type, config_class in transformers.CONFIG_MAPPING.items():
        if "text_config" in config_class.sub_configs and model_type not in table:
            try:
                inner = config_class().text_config.model_type
            except (AttributeError, ImportError, ValueError):
                continue  # it has no default text model, or needs timm
            if inner in table:
                table[model_type] = {"text": inner}
    return table


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    rows = (f"{json.dumps(key)}: {json.dumps(row)}" for key, row in sorted(survey().items()) if key)
    target = ROOT / "notebooks_bindings" / "lastbit" / "_ops/tables/families.json"
    target.write_text("{\n" + ",\n".join(rows) + "\n}\n", encoding="utf-8")
