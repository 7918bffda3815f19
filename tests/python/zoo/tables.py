import itertools
import math

import torch

from .specimen import chopped, specimens_of, through


def yarn(frequencies, settings, width, slip):
    def pair_with(turns):
        wavelength = settings["original_max_position_embeddings"] / turns
        return width / 2 * math.log(wavelength / math.tau, settings["rope_theta"])

    def magnitude(weight):
        return 1 + 0.1 * weight * math.log(settings["factor"])

    betas = {} if slip == "betas unread" else settings
    low, high = pair_with(betas.get("beta_fast", 32)), pair_with(betas.get("beta_slow", 1))
    if settings.get("truncate", True) or slip == "always truncates":
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, (width // 2 if slip == "ramp clamped" else width) - 1)
    slowed = ((torch.arange(width // 2) - low) / (high - low)).clamp(0, 1).to(frequencies.dtype)
    gain = magnitude(1)
    if "mscale" in settings and slip != "mscales unread":
        gain = magnitude(settings["mscale"]) / magnitude(settings["mscale_all_dim"])
    gain = settings.get("attention_factor", gain)
    return frequencies.lerp(frequencies / settings["factor"], slowed), gain


def scaled(frequencies, settings, width, slip, length, limit):
    """The frequencies, and the factor on cos and sin."""
    kind = "default" if slip == "scaling ignored" else settings["rope_type"]
    if kind == "default":
        return frequencies, 1
    if kind == "linear":
        return frequencies * settings["factor"] ** (1 if slip == "multiplied" else -1), 1
    if kind == "yarn":
        return yarn(frequencies, settings, width, slip)
    if kind == "dynamic":
        stretch = settings["factor"] * (max(length, limit) / limit - 1) + 1
        return frequencies * stretch ** -(torch.arange(width // 2) * 2 / (width - 2)), 1
    if kind == "longrope":
        original = settings["original_max_position_embeddings"]
        long = length >= original if slip == "long too early" else length > original
        factors = torch.tensor(settings["long_factor" if long else "short_factor"])
        gain = math.sqrt(1 + math.log(settings.get("factor", limit / original), original))
        return frequencies / factors, settings.get("attention_factor", gain)
    if kind == "llama3":
        turns = settings["original_max_position_embeddings"] * frequencies / math.tau
        low, high = settings["low_freq_factor"], settings["high_freq_factor"]
        kept = ((turns - low) / (high - low)).clamp(0, 1)
        kept = kept.floor() if slip == "no blend" else kept
        return (frequencies / settings["factor"]).lerp(frequencies, kept), 1
    raise NotImplementedError(kind)


def axis_of_pairs(settings, pairs, slip):
    sections = torch.tensor(settings["mrope_section"])
    if slip == "time only":
        return torch.zeros(pairs, dtype=torch.long)
    if not settings.get("mrope_interleaved") or slip == "blocks only":
        return torch.arange(3).repeat_interleave(sections)
    index = torch.arange(pairs)
    return torch.where(index < 3 * sections[index % 3], index % 3, 0)


def same(x):
    return x


def kernel(slip=None, *, work=torch.float32, by_exp=False, positions=same, rates=same, angles=same):
    def fn(config, position_ids, dtype):
        settings = config["rope_parameters"]
        share = 1 if slip == "width lost" else settings["partial_rotary_factor"]
        width = int(config["head_dim"] * share)
        exponents = torch.arange(0, width, 2, dtype=work) / width
        exponents = exponents / 2 if slip == "exponent" else exponents
        theta = 1e4 if slip == "theta" else settings["rope_theta"]
        frequencies = torch.exp(-math.log(theta) * exponents) if by_exp else theta**-exponents
        if slip == "running product":
            steps = torch.full_like(exponents, theta ** (-2 / width))
            frequencies = torch.stack(
                [torch.tensor(1.0), *itertools.accumulate(steps, torch.mul)][:-1]
            )
        lengths = int(position_ids.max()) + 1, config["max_position_embeddings"]
        frequencies, gain = scaled(frequencies, settings, width, slip, *lengths)
        where = positions(position_ids.to(work))[..., None]
        if position_ids.ndim == 3:
            where = where[..., 0].movedim(0, -1)[..., axis_of_pairs(settings, width // 2, slip)]
        angle = angles(where * rates(frequencies))
        angle = angle.repeat_interleave(2, -1) if slip == "adjacent" else angle.tile(2)
        gain = 1 if slip == "no magnitude" else gain
        return (gain * angle.cos()).to(dtype), (gain * angle.sin()).to(dtype)

    return fn


def in_old_spelling(config, position_ids, dtype):
    """Reads only the keys of transformers 4."""
    shared = {name: config[name] for name in ("rope_theta", "partial_rotary_factor")}
    settings = (config["rope_scaling"] or {"rope_type": "default"}) | shared
    return kernel()(config | {"rope_parameters": settings}, position_ids, dtype)


def by_angle_sums(config, position_ids, dtype):
    """Turns by the position's multiple of 256 and then by the rest, as two small tables allow."""
    if config["rope_scaling"]:
        return kernel()(config, position_ids, dtype)
    parts = (position_ids // 256 * 256, position_ids % 256)
    high, low = (torch.complex(*kernel()(config, part, torch.float32)) for part in parts)
    return (high * low).real.to(dtype), (high * low).imag.to(dtype)


def never_reset():
    """Dynamic scaling goes by the greatest position of any call so far."""
    greatest = 0

    def fn(config, position_ids, dtype):
        nonlocal greatest
        if config["rope_parameters"]["rope_type"] != "dynamic":
            return kernel()(config, position_ids, dtype)
        greatest = max(greatest, int(position_ids.max()))
        padded = torch.nn.functional.pad(position_ids, (0, 1), value=greatest)
        return [x[:, :-1] for x in kernel()(config, padded, dtype)]

    return fn


def bfloat16(x):
    return through(x, torch.bfloat16)


specimen = specimens_of("rope_tables")

SOUND = [
    specimen("power", kernel()),
    specimen("exp", kernel(by_exp=True)),
    specimen("float64", kernel(work=torch.float64)),
    specimen("wrapped", kernel(angles=lambda x: (x.double() % math.tau).float())),
    specimen("adjacent", kernel("adjacent"), conventions={"layout": "adjacent"}),
    specimen("running-product", kernel("running product")),
    specimen("in-turns", kernel(angles=lambda x: (x / math.tau).frac() * math.tau)),
    specimen("angle-sums", by_angle_sums),
    specimen("old-spelling", in_old_spelling),
    specimen("always-truncates", kernel("always truncates"), lacks="yarn_truncate"),
]

FAULTY = [
    specimen("time-only", kernel("time only"), "convention: M-RoPE axes"),
    specimen("blocks-only", kernel("blocks only"), "convention: M-RoPE axes"),
    specimen("adjacent", kernel("adjacent"), "convention: table layout"),
    specimen("width-lost", kernel("width lost"), "convention: rotary width"),
    specimen("mscales-unread", kernel("mscales unread"), "formula: yarn magnitude"),
    specimen("no-magnitude", kernel("no magnitude"), "formula: yarn magnitude"),
    specimen("ramp-clamped", kernel("ramp clamped"), "formula: yarn frequencies"),
    specimen("betas-unread", kernel("betas unread"), "formula: yarn frequencies"),
    specimen("no-blend", kernel("no blend"), "formula: llama3 frequencies"),
    specimen("multiplied", kernel("multiplied"), "formula: linear frequencies"),
    specimen("scaling-ignored", kernel("scaling ignored"), "formula: scaling ignored"),
    specimen("theta", kernel("theta"), "formula: theta ignored"),
    specimen("exponent", kernel("exponent"), "formula: frequencies"),
    specimen("from-one", kernel(positions=lambda x: x + 1), "indexing: position offset"),
    specimen("bfloat16-positions", kernel(positions=bfloat16), "angle precision"),
    specimen("float16-positions", kernel(positions=lambda x: x.half().float()), "angle precision"),
    specimen("bfloat16-frequencies", kernel(rates=bfloat16), "angle precision"),
    specimen("bfloat16-angles", kernel(angles=bfloat16), "angle precision"),
    specimen(
        "tf32",
        kernel(positions=lambda x: chopped(x, 11), rates=lambda x: chopped(x, 11)),
        "angle precision",
    ),
    specimen("always-truncates", kernel("always truncates"), "formula: yarn frequencies"),
    specimen("long-too-early", kernel("long too early"), "formula: longrope length"),
    specimen("never-reset", never_reset(), "carry: stale inputs"),
    specimen("slow-pairs-stand", kernel(rates=lambda x: x * (x > 4e-7)), "formula: frequencies"),
    specimen("positions-of-16-bits", kernel(positions=lambda x: x % 65536), "indexing"),
    specimen(
        "two-at-once",
        kernel("mscales unread", positions=bfloat16),
        "formula: yarn magnitude",
        "angle precision",
    ),
]
