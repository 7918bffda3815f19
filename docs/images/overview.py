"""Draws overview.png, beside this file: the report's heat map, and three of its studies.

The model is a small Qwen3.5 with seeded weights, whose heads forget at rates from slow to fast.
"""

import io
import tempfile
from pathlib import Path

import torch
import transformers
from PIL import Image

import lastbit as lb
from lastbit.studies import _inverse, _length, _plot, _rounding
from lastbit.studies._shared import select


def picture(figure):
    drawn = io.BytesIO()
    figure.savefig(drawn, format="png", dpi=140)
    return Image.open(drawn).convert("RGB")


def heat_map():
    torch.manual_seed(0)
    config = transformers.Qwen3_5TextConfig(
        vocab_size=200,
        hidden_size=128,
        intermediate_size=64,
        num_hidden_layers=8,
        num_attention_heads=2,
        num_key_value_heads=2,
        linear_num_key_heads=8,
        linear_num_value_heads=8,
        linear_key_head_dim=64,
        linear_value_head_dim=64,
    )
    model = transformers.Qwen3_5TextModel(config).to(torch.bfloat16).requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.copy_(torch.linspace(-7, 1, 8))
    tokens = torch.randint(200, (1, 512))
    tokens[:, 400:] = 0  # padding, under which the keys repeat
    with tempfile.TemporaryDirectory() as folder, lb.capture(model, folder) as paths:
        model(tokens)
        rules = [path for path in paths if "gated_delta_rule" in path.name]
        plans = {"inverse_method": "squaring"}, {"rule": "recurrent", "state": "bfloat16"}
        figure, *_ = lb.studies.gdn_cases(rules, *plans).figures().values()
    figure.suptitle("Is a plan safe on my model? A cross is over the limit")
    return figure


def survey():
    pairs = select(lb.studies.rope_rounding().tables["pairs"], dtype="BF16")
    lengths = lb.studies.gdn_length().tables["errors"]
    keys = select(lb.studies.inverse().tables["errors"], family="keys", size=64, precision="FP32")
    figure, (rope, gdn, inverse) = _plot.panels(1, 3, 4.3)
    _rounding.draw_panel(rope, pairs, 100 * max(_plot.column(pairs, "differing_share")))
    rope.set_title("RoPE in BF16: % of results that differ", size=10)
    state = "worst_head_state_error"
    _length.draw_panel(gdn, lengths, state, _plot.column(lengths, state))
    gdn.set_title("Gated delta rule: error of the state", size=10)
    _inverse.draw_panel(inverse, keys, "similarity", _plot.column(keys, "error"))
    inverse.set_title("Inverse in FP32, n = 64", size=10)
    for axes in (gdn, inverse):
        axes.legend(
            loc="upper center", bbox_to_anchor=(0.5, -0.2), ncols=2, frameon=False, fontsize=8
        )
    return figure


top, bottom = picture(heat_map()), picture(survey())
both = Image.new("RGB", (top.width, top.height + bottom.height))
both.paste(top)
both.paste(bottom, (0, top.height))
both.quantize(256, Image.Quantize.MAXCOVERAGE).save(
    Path(__file__).with_suffix(".png"), optimize=True
)
