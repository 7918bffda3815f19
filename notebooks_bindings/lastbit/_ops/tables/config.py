"""Reads RoPE's parameters from an HF config, in every spelling, as transformers 5.17 reads them."""

import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import numpy as np

from lastbit import _core
from lastbit._base.arrays import Array, is_tensor
from lastbit._base.foreign import Foreign, Keywords
from lastbit._base.host import in_default_environment
from lastbit._base.profiles import warn

from .families import UNKNOWN, newest_is_installed
from .guesses import guesses
from .hf_config import ConfigLike, TextModel, count, mentions, number, text_model, without_nulls

_TYPES = _core.choices["rope_type"]
_OLD_TYPES = {"mrope": "default", "su": "longrope"}
_OLD_KEYS = {
    "rotary_emb_base": "rope_theta",
    "rotary_pct": "partial_rotary_factor",
    "n_embd": "hidden_size",
    "n_embed": "hidden_size",
    "n_head": "num_attention_heads",
}
_SIGNS_OF_ROPE = {"rope_theta", "rope_parameters", "rope_scaling", "rotary_dim", "rotary_emb_base"}

Spelling: TypeAlias = dict[str, tuple[str, bool]]
"""From before the parameters were keyed by layer type: for each layer type, the key of its theta
and whether `rope_scaling` reaches it."""
_GEMMA3 = {
    "full_attention": ("rope_theta", True),
    "sliding_attention": ("rope_local_base_freq", False),
}
_MODERNBERT = {
    "full_attention": ("global_rope_theta", True),
    "sliding_attention": ("local_rope_theta", True),
}
_DEEPSEEK_V4 = {"main": ("rope_theta", False), "compress": ("compress_rope_theta", True)}
_MIMO = {"full_attention": ("rope_theta", True), "sliding_attention": ("swa_rope_theta", True)}
_FLAT_SPELLINGS: dict[str | None, Spelling] = {
    **dict.fromkeys(("gemma3_text", "gemma3n_text", "t5gemma2_text", "t5gemma2_decoder"), _GEMMA3),
    **dict.fromkeys(("modernbert", "modernbert-decoder"), _MODERNBERT),
    "olmo3": {"full_attention": ("rope_theta", True), "sliding_attention": ("", False)},
    "deepseek_v4": _DEEPSEEK_V4,
    "mimo_v2_flash": _MIMO,
    "ergo": {"sliding_attention": ("rope_theta", True)},
}
_PER_LAYER = ("rope_theta", "partial_rotary_factor")
_WIDE_GLOBAL_HEADS = (
    "embedding_gemma2_text",
    "gemma4_text",
    "gemma4_unified_text",
    "diffusion_gemma_text",
)


class RopeConfig(NamedTuple):
    """The C++ struct of that name, and the layout of the model's own tables."""

    rope_type: str
    width: int
    rope_theta: float
    factor: float = 1.0
    attention_factor: float | None = None
    max_position_embeddings: int = 0
    original_max_position_embeddings: int = 0
    seq_len: int | None = None
    alpha: float = 1.0
    beta_fast: float = 32.0
    beta_slow: float = 1.0
    mscale: float = 0.0
    mscale_all_dim: float = 0.0
    truncate: bool = True
    short_factor: tuple[float, ...] = ()
    long_factor: tuple[float, ...] = ()
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    turning_pairs: int = 0
    mrope: str = "none"
    mrope_section: tuple[int, ...] = (0, 0, 0)
    layout: str = "half"


def rope_config(
    config: ConfigLike, *, layer_type: str | None = None, seq_len: int | None = None
) -> RopeConfig:
    """Reads a config once, into a record that `rope_positions` and `rope_tables` take in its place.

    They then spend no time on reading it, and `torch.compile` keeps them in one graph. The
    arguments are those of `rope_tables`, but the types dynamic and longrope need `seq_len`.
    """
    found = read_rope_config(config, layer_type, seq_len, np.empty((3, 0, 0)))
    if seq_len is None and found.rope_type in ("dynamic", "longrope"):
        raise ValueError(f"seq_len: got None, wanted the length that {found.rope_type} scales for")
    return found


def read_rope_config(
    config: ConfigLike | RopeConfig,
    layer_type: str | None = None,
    seq_len: int | None = None,
    positions: Array | None = None,
    inv_freq: Array | None = None,
    layout: str | None = None,
) -> RopeConfig:
    """The parameters for one call. `positions` are looked at only if a length is needed and
    `seq_len` is None; without them the length is that of a freshly built model."""
    if not isinstance(config, RopeConfig):
        return _read(config, layer_type, seq_len, positions, inv_freq, layout)
    for name, given in (("layer_type", layer_type), ("seq_len", seq_len)):
        if given is not None:
            raise ValueError(f"{name}: got {given!r:.80}, wanted None: give it to rope_config")
    if getattr(positions, "ndim", 0) <= 2:
        config = _amended(config, mrope="none", mrope_section=(0, 0, 0))
    return _amended(config, layout=layout or config.layout)


@in_default_environment
def _read(
    config: ConfigLike,
    layer_type: str | None,
    seq_len: int | None,
    positions: Array | None,
    inv_freq: Array | None,
    layout: str | None,
) -> RopeConfig:
    if layer_type is not None and not isinstance(layer_type, str):
        raise TypeError(f"layer_type: got {layer_type!r:.80}, wanted a name")
    if seq_len is not None:
        seq_len = count("seq_len", seq_len, least=0)
    written = text_model(config)

    def read(ignored: Collection[str]) -> tuple[RopeConfig, list[str]]:
        model = _layer_model(written, layer_type, ignored)
        given = _parameters(model, layer_type)
        if "alpha" in ignored:
            given.pop("alpha", None)
        kind = _rope_type(model, given)
        fields = _geometry(model, given, kind) | _scaling(given, kind)
        if getattr(positions, "ndim", 0) > 2:
            fields |= _mrope(model, given)
        if model.model_type == "phimoe" and kind != "default":
            # Its length picks the attention factor alone: the frequencies stay the short ones.
            limit = fields.get("original_max_position_embeddings", 0)
            key = "long_mscale" if _length(seq_len, positions) > limit else "short_mscale"
            fields |= {"attention_factor": number(key, given.get(key)), "seq_len": 0}
        elif "alpha" in fields and model.family is not UNKNOWN and newest_is_installed():
            fields["seq_len"] = 0  # in 5.27 no length makes Hunyuan give up its alpha
        elif kind in ("dynamic", "longrope") and inv_freq is None:
            fields["seq_len"] = _length(seq_len, positions)
        found = RopeConfig(kind, layout=layout or model.family.layout, **fields)
        return found, list(guesses(written, model, given, found.width, layer_type, layout))

    ignored = [key for key in written.family.ignored_keys() if mentions(written.fields, key)]
    found, doubts = read(ignored)
    with suppress(TypeError, ValueError):  # as written, it may make no sense at all
        if not ignored or read(())[0] == found:
            ignored = []
    if ignored:
        doubts.append(f"{', '.join(ignored)}: ignored, as transformers does for this model_type")
    for doubt in doubts:
        warn(doubt)
    return found


def _amended(config: RopeConfig, **changes: Foreign) -> RopeConfig:
    """`_replace`, which torch 2.6 cannot compile."""
    return RopeConfig(*[changes.get(name, getattr(config, name)) for name in RopeConfig._fields])


def _length(seq_len: int | None, positions: Array | None) -> int:
    if seq_len is not None:
        return seq_len
    if positions is None or 0 in positions.shape:
        return 0
    if is_tensor(positions) and sys.modules["torch"].jit.is_tracing():
        raise ValueError("seq_len: got None, wanted a length: a trace would keep this call's")
    return int(number("position_ids", float(positions.max()))) + 1


def _layer_model(model: TextModel, layer_type: str | None, ignored: Collection[str]) -> TextModel:
    """The model with today's keys, a layer type's overrides and its class's defaults filled in."""
    model_type, family, written = model.model_type, model.family, model.fields
    if family.own_positions:
        raise ValueError(
            f"config: got the model type {model_type!r}, whose angles follow a scheme of its own, "
            "wanted a model with one position axis or with M-RoPE in blocks or interleaved"
        )
    if model_type and family is UNKNOWN and not _SIGNS_OF_ROPE & written.keys():
        raise ValueError(
            f"config: got the model type {model_type!r} and no rope_theta or rope_parameters, "
            "wanted a model with RoPE"
        )
    fields = {key: x for key, x in written.items() if key not in ignored}
    fields = {key: fields[name] for key, name in family.names.items() if name in fields} | fields
    fields |= {new: fields[old] for old, new in _OLD_KEYS.items() if old in fields}
    defaults = {"rope_theta": 1e4, **family.defaults}
    if _by_layer(defaults.pop("rope_parameters", {})):
        del defaults["rope_theta"]
    return model._replace(fields=defaults | fields | _layer_overrides(model, layer_type))


def _layer_overrides(model: TextModel, layer_type: str | None) -> Keywords:
    fields = model.fields
    by_index = without_nulls("per_layer_config", fields.get("per_layer_config", {}))
    if by_index and layer_type in _list("layer_types", fields.get("layer_types", [])):
        layer = str(list(fields["layer_types"]).index(layer_type)).zfill(9)  # keys may be "05"
        found = [own for key, own in by_index.items() if str(key).zfill(9) == layer]
        return without_nulls("per_layer_config", found[0]) if found else {}
    if model.model_type in _WIDE_GLOBAL_HEADS and layer_type == "full_attention":
        size = fields.get("global_head_dim", None if "per_layer_config" in fields else 512)
        return {"head_dim": size} if size else {}
    return {}


def _parameters(model: TextModel, layer_type: str | None) -> Keywords:
    """The layer type's `rope_parameters`, with what they take from the top level."""
    fields = model.fields
    usual = model.family.defaults.get("rope_parameters", {})
    key = "rope_scaling" if fields.get("rope_scaling") else "rope_parameters"
    given = without_nulls(key, fields.get(key, {}))
    spelling = _flat_spelling(model, layer_type)
    if spelling or (_by_layer(usual) and not _by_layer(given)):
        given = _spread_over_layers(model, spelling, {} if _by_layer(given) else given, usual)
    if not given and key not in fields:
        given = dict(usual)
    shared = ("rope_theta", "partial_rotary_factor", "max_position_embeddings")
    inherited = {key: fields[key] for key in shared if key in fields}
    if _by_layer(given):
        own = _pick_layer(given, layer_type)
        if "rope_theta" not in inherited and usual.get(str(layer_type)):
            inherited["rope_theta"] = usual[layer_type]["rope_theta"]
        given = own | {"truncate": True}  # HF looks for it beside the layer types, not under them
    else:
        _check_flat(model, layer_type)
        if "original_max_position_embeddings" in fields:
            given["original_max_position_embeddings"] = fields["original_max_position_embeddings"]
    given.pop("max_position_embeddings", None)
    return inherited | given


def _flat_spelling(model: TextModel, layer_type: str | None) -> Spelling:
    """An unknown model has the spelling whose keys it uses for the layer type asked for."""
    if model.family is not UNKNOWN:
        return _FLAT_SPELLINGS.get(model.model_type, {})
    for spelling in (_GEMMA3, _MODERNBERT, _DEEPSEEK_V4, _MIMO):
        if layer_type in spelling and all(key in model.fields for key, _ in spelling.values()):
            return spelling
    return {}


def _spread_over_layers(
    model: TextModel, spelling: Spelling, scaling: Keywords, usual: Keywords
) -> Keywords:
    if not spelling:
        if scaling or {"rope_theta", "partial_rotary_factors"} & model.fields.keys():
            raise ValueError(
                f"rope_parameters: got one set for all layers of a {model.model_type} model, "
                "wanted a set for each layer type, as transformers saves them"
            )
        return usual
    saved = without_nulls("rope_parameters", model.fields.get("rope_parameters", {}))
    layers = {name: x for name, x in saved.items() if isinstance(x, Mapping)}
    for layer_type, (key, scaled) in spelling.items():
        own = dict(usual.get(layer_type, {}))
        own["rope_theta"] = model.fields.get(key, own.get("rope_theta"))
        if spelling in (_DEEPSEEK_V4, _MIMO) and layer_type not in layers:
            own.pop("rope_type", None)  # elsewhere, as in HF, it beats a `type` in rope_scaling
            if (share := model.fields.get("partial_rotary_factor")) is not None:
                own["partial_rotary_factor"] = share
            if spelling is _DEEPSEEK_V4:
                own["attention_factor"] = 1
                scaling = {key: x for key, x in scaling.items() if key not in _PER_LAYER}
        elif spelling in (_DEEPSEEK_V4, _MIMO):
            own = {"rope_theta": own["rope_theta"]}
        own |= without_nulls(layer_type, saved.get(layer_type, {}))
        layers[layer_type] = own | scaling if scaled else own
    return layers


def _pick_layer(by_layer: Keywords, layer_type: str | None) -> Keywords:
    names = [name for name, own in by_layer.items() if isinstance(own, Mapping)]
    if layer_type is None and len(names) == 1:
        layer_type = names[0]
    if layer_type is None or layer_type not in names:
        raise ValueError(
            f"layer_type: got {layer_type!r}, wanted one of {', '.join(map(repr, names))}, "
            "the layer types for which this config has RoPE"
        )
    return without_nulls(layer_type, by_layer[layer_type])


def _check_flat(model: TextModel, layer_type: str | None) -> None:
    names = _list("layer_types", model.fields.get("layer_types", []))
    if layer_type is not None and names and layer_type not in names:
        wanted = ", ".join(sorted(set(map(repr, names))))
        raise ValueError(f"layer_type: got {layer_type!r}, wanted None or one of {wanted}")
    thetas = _list("layer_rope_theta", model.fields.get("layer_rope_theta", []))
    if len({number("layer_rope_theta", theta) for theta in thetas if theta}) > 1:
        raise ValueError(
            "layer_rope_theta: got several values, wanted a config for one layer, with its theta "
            "in rope_parameters"
        )


def _rope_type(model: TextModel, given: Keywords) -> str:
    spelled = given.get("rope_type", given.get("type", "default"))
    kind = _OLD_TYPES.get(spelled, spelled) if isinstance(spelled, str) else spelled
    if kind == "yarn" and model.model_type in ("phi3", "phi4_multimodal"):
        return "longrope"
    if kind not in _TYPES:
        wanted = ", ".join(map(repr, _TYPES))
        raise ValueError(f"rope_type: got {spelled!r:.80}, wanted one of {wanted}")
    return str(kind)


def _geometry(model: TextModel, given: Keywords, kind: str) -> Keywords:
    fields = model.fields
    found: Keywords = {"rope_theta": number("rope_theta", given.get("rope_theta"))}
    # Latent attention, and GPT-J, name the rotated width itself.
    for key in ("qk_rope_head_dim", "rotary_dim"):
        if key in fields and kind != "proportional":
            return found | {"width": count(key, fields[key])}

    head_key = model.family.names.get("head_dim")
    if fields.get("head_dim") is not None or head_key:
        head = count(head_key or "head_dim", fields.get("head_dim"))
    elif {"hidden_size", "num_attention_heads"} <= fields.keys():
        heads = count("num_attention_heads", fields["num_attention_heads"])
        head = count("hidden_size", fields["hidden_size"]) // heads
    else:
        raise ValueError(
            "head_dim: got nothing in the config, wanted it or hidden_size and num_attention_heads"
        )
    share = number("partial_rotary_factor", given.get("partial_rotary_factor", 1))
    if not 0 <= share <= 1:
        raise ValueError(f"partial_rotary_factor: got {share}, wanted 0 to 1")
    if kind == "proportional":
        if head % 2:
            warn(f"head_dim: got {head}, which is odd, and taken as {head - 1}")
        return found | {"width": head // 2 * 2, "turning_pairs": int(share * head // 2)}
    whole = kind == "default" and model.family.always_whole
    return found | {"width": head if whole else int(head * share)}


def _scaling(given: Keywords, kind: str) -> Keywords:
    def required(*keys: str) -> Keywords:
        return {key: number(key, given.get(key)) for key in keys}

    def unless_zero(*keys: str) -> Keywords:
        return required(*(key for key in keys if given.get(key)))

    def limit() -> int:
        return count("max_position_embeddings", given.get("max_position_embeddings"))

    if kind == "default" or (kind == "proportional" and "factor" not in given):
        return {}
    if kind in ("linear", "proportional"):
        return required("factor")
    if kind == "dynamic":
        return required("factor") | unless_zero("alpha") | {"max_position_embeddings": limit()}

    key = "original_max_position_embeddings"
    original = count(key, given[key]) if key in given else limit()
    found: Keywords = {key: original}
    if kind == "llama3":
        return found | required("factor", "low_freq_factor", "high_freq_factor")
    found |= required("factor") if "factor" in given else {"factor": limit() / original}
    if "attention_factor" in given:
        found |= required("attention_factor")
    if kind == "yarn":
        truncate = given.get("truncate", True)
        if truncate not in (True, False, None):
            raise TypeError(f"truncate: got {truncate!r:.80}, wanted true or false")
        found |= unless_zero("beta_fast", "beta_slow", "mscale", "mscale_all_dim")
        return found | {"truncate": bool(truncate)}
    for key in ("short_factor", "long_factor"):
        found[key] = tuple(number(key, x) for x in _list(key, given.get(key)))
    return found


def _mrope(model: TextModel, given: Keywords) -> Keywords:
    sections = given.get("mrope_section", model.family.mrope_section)
    if sections is None:
        return {}
    if len(_list("mrope_section", sections)) != 3:
        raise ValueError(f"mrope_section: got {sections!r:.80}, wanted three sizes")
    # A model class has one order, whatever its config says.
    order = model.family.mrope or ("interleaved" if given.get("mrope_interleaved") else "blocks")
    sizes = tuple(count("mrope_section", size, least=0) for size in sections)
    return {"mrope": order, "mrope_section": sizes}


def _by_layer(parameters: Keywords) -> bool:
    return any(isinstance(value, Mapping) for value in parameters.values())


def _list(name: str, value: object) -> list[Foreign]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"{name}: got {value!r:.80}, wanted a list")
    return list(value)
