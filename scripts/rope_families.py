"""Writes what lastbit knows of HF's model families, by probing the installed transformers.

A config.json leaves out whatever equals its class's default, and says nothing of how the class
lays out its tables. The file keeps those facts, so that no config needs transformers to be read.

With transformers 5.17 it writes lastbit/_ops/tables/families.json. With the newest release that
lastbit covers, it writes the rows that are new or changed to families-newest.json beside it.
"""

import copy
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
from lastbit._ops.tables.families import RARE_KEYS, USUAL_KEYS  # noqa: E402

SIZES = (
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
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
FAR = (2**24, 2**24 + 1)  # one position in FP32
LINEAR = {"rope_type": "linear", "factor": 2.0}
# A value for each key that no class has as its default. Other keys hold a theta.
TRIED: dict[str, Any] = {
    **dict.fromkeys(("partial_rotary_factor", "rotary_pct"), 0.75),
    **dict.fromkeys(("head_dim", "qk_rope_head_dim", "rotary_dim", "n_head"), 24),
    **dict.fromkeys(("n_embd", "n_embed"), 15360),
    **dict.fromkeys(("rope_scaling", "rope_parameters"), LINEAR | {"factor": 3.0}),
}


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
        for parameters in [given] if "rope_type" in given else filter(None, given.values()):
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
    far = [hf_rotary.tables(module, positions.long() * x, layer_type=layer_type)[1] for x in FAR]
    if not torch.equal(*far):
        found["fp64_angles"] = True
    if len(sin) == pairs:
        found["layout"] = "pair"
    elif sin[0] == sin[1]:
        found["layout"] = "adjacent"
    if hasattr(module, "mrope_section"):
        found["mrope"] = "interleaved" if sin[2] == 0 else "blocks"
    return found


def frequencies(config_class: Any, rotary_class: Any, fields: dict[str, Any]) -> Any:
    """None if transformers refuses the config."""
    try:
        module = rotary_class(config_class.from_dict(copy.deepcopy(fields)))
    except Exception:
        return None
    return [hf_rotary.inv_freq(module, kind).tolist() for kind in hf_rotary.layer_types(module)]


def keys_read(config_class: Any, rotary_class: Any) -> dict[str, Any]:
    """The rare keys that change the class's frequencies, and the usual ones that do not."""

    def given(fields: dict[str, Any]) -> Any:
        return frequencies(config_class, rotary_class, fields)

    configs = ({}, {"rope_parameters": LINEAR}, {"rope_scaling": LINEAR})
    starts = [(start, given(start)) for start in configs]
    read = {
        key
        for key in (*RARE_KEYS, *USUAL_KEYS)
        for start, before in starts
        if before is not None and given(start | {key: TRIED.get(key, 12345.0)}) != before
    }
    if "rope_type" not in getattr(config_class(), "rope_parameters", LINEAR):
        read.add("rope_parameters")  # they are keyed by layer type, and those tried were not
    found = {
        "reads": [key for key in RARE_KEYS if key in read],
        "ignores": [key for key in USUAL_KEYS if key not in read],
    }
    dynamic = {"head_dim": 64, "rope_parameters": {"rope_type": "dynamic", "factor": 1.0}}
    with_alpha = dynamic | {"rope_parameters": dynamic["rope_parameters"] | {"alpha": 2.0}}
    if given(dynamic) != given(with_alpha):
        found["reads"].append("alpha")
    return {name: keys for name, keys in found.items() if keys}


def describe(config_class: Any, rotary_class: Any) -> dict[str, Any]:
    if config_class.model_type in OWN_POSITIONS:
        return {"own_positions": True}
    names = {key: name for key, name in config_class.attribute_map.items() if key in SIZES}
    family = {"defaults": defaults(config_class), **behaviour(config_class, rotary_class)}
    family |= keys_read(config_class, rotary_class)
    return {**family, "names": names} if names else family


def survey() -> dict[str, Any]:
    table: dict[str, Any] = {name: {"own_positions": True} for name in OWN_POSITIONS}
    for folder in hf_rotary.folders():
        for config_class in hf_rotary.classes_of(folder, "configuration"):
            if getattr(config_class, "default_rope_type", None) == "axial":
                table[config_class.model_type] = {"own_positions": True}
        for model_type, classes in hf_rotary.families(folder).items():
            try:
                table[model_type] = describe(*classes)
            except Exception as error:
                print(f"{model_type} is left out, and will be warned about: {error!r}")
    for model_type, config_class in transformers.CONFIG_MAPPING.items():
        if "text_config" in config_class.sub_configs and model_type not in table:
            try:
                inner = config_class().text_config.model_type
            except Exception:
                continue  # it has no default text model, or needs timm
            if inner in table:
                table[model_type] = {"text": inner}
    return table


if __name__ == "__main__":
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    table = json.loads(json.dumps({key: row for key, row in sorted(survey().items()) if key}))
    target = ROOT / "notebooks_bindings/lastbit/_ops/tables/families.json"
    if not transformers.__version__.startswith("5.17."):
        known = json.loads(target.read_bytes())
        table = {key: row for key, row in table.items() if row != known.get(key)}
        # 0.1.0 took these for unknown models, so they get a warning and not a refusal.
        table = {key: row for key, row in table.items() if not row.get("own_positions")}
        target = target.with_name("families-newest.json")
    rows = (f"{json.dumps(key)}: {json.dumps(row)}" for key, row in table.items())
    target.write_text("{\n" + ",\n".join(rows) + "\n}\n", encoding="utf-8")
