"""Every RoPE function of transformers, and ERNIE-Image's of diffusers, against `lb.rope`."""

import pytest
import torch

import lastbit as lb
import rope_coverage as coverage
from lastbit._base.arrays import to_torch
from lastbit._hf.patch import sketch

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def results_and_gradients(function, arguments, values):
    results = function(**arguments)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(7)
    grads = [sketch.draw(values, y.shape, y.dtype, True, generator).to(y.device) for y in results]
    leaves = [x for x in arguments.values() if x.requires_grad]
    return *results, *torch.autograd.grad(results, leaves, grads)


def through_the_public_function(plan):
    def rotate(q, k, cos, sin):
        return lb.rope(q, k, cos, sin, plan.unsqueeze_dim, **plan.recipe._asdict())

    return lambda **tensors: plan.apply(tensors, rotate)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtypes", coverage.DTYPES, ids=str)
def test_each_recipe_holds_on_larger_inputs_that_the_search_has_not_seen(dtypes, device):
    for family in coverage.families():
        if coverage.refusal_of(family, [dtypes]):
            continue
        plan, swap = coverage.plan_of(family, dtypes, device), family.swap
        make = coverage.example_maker(family, dtypes, device)
        for values in sketch.VALUES:
            arguments, name = make(values, 1000), f"{family}, {values.__name__}"
            expected = results_and_gradients(swap.body, arguments, values)
            public = results_and_gradients(through_the_public_function(plan), arguments, values)
            lb.assert_bit_equal(public, expected, name=name)
            swapped = results_and_gradients(swap, arguments, values)
            lb.assert_bit_equal(swapped, expected, name=name)
            assert [x.stride() for x in swapped] == [x.stride() for x in expected], name
        assert not swap.record.eager or plan.form == "complex_table"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_the_inputs_are_as_hard_as_they_are_said_to_be(dtype):
    generator = torch.Generator().manual_seed(0)
    _, _, zeros, tiny, huge = (sketch.draw(v, [999], dtype, True, generator) for v in sketch.VALUES)
    assert set(zeros[zeros == 0].signbit().tolist()) == {False, True}
    assert ((tiny != 0) & (tiny.abs() < torch.finfo(dtype).smallest_normal)).sum() > 500
    assert huge.isinf().any()


@pytest.mark.skipif(coverage.RELEASE != "5.17", reason="the page describes transformers 5.17")
def test_the_coverage_and_its_page():
    every, covered = coverage.folders()
    assert len(every) == 183
    assert len(covered) >= 175
    stale = "run `python tests/python/rope_coverage.py`"
    assert coverage.PAGE.read_text(encoding="utf-8") == coverage.page(), stale


@pytest.mark.gpu
def test_the_complex_product_is_fused_on_a_gpu():
    users = [f for f in coverage.families() if {"llama4", "deepseek_v2"} & {*f.folders}]
    plans = [coverage.plan_of(family, coverage.DTYPES[-1], "cuda") for family in users]
    assert {plan.recipe.rounding for plan in plans} == {"complex"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("head_size", [128, 160], ids=["whole head", "with a tail"])
def test_ernie_image_against_diffusers(monkeypatch, dtype, head_size):
    """Its rotation is a local function, so this catches what the processor hands to attention."""
    from diffusers.models.transformers import transformer_ernie_image as ernie

    class Attention:
        heads, norm_q, norm_k, to_out = 3, None, None, (torch.nn.Identity(),)

    def eager(q, k):
        handed = []
        layer = Attention()
        layer.to_q, layer.to_k, layer.to_v = (lambda _, x=x: x.flatten(2) for x in (q, k, k))
        monkeypatch.setattr(ernie, "dispatch_attention_fn", lambda *x, **_: handed.extend(x) or q)
        ernie.ErnieImageSingleStreamAttnProcessor()(layer, None, None, angles)
        return tuple(handed[:2])

    def ours(q, k):
        cos, sin = (table[:, :, 0, ::2] for table in (angles.cos(), angles.sin()))
        assert (cos.dtype, cos.shape) == (torch.float32, (2, 11, 64))
        return lb.rope(q, k, cos, sin, unsqueeze_dim=2, table="doubled", round_tables=True)

    ids = to_torch(lb.cases.random((2, 11, 3), distribution="uniform", scale=200)).floor()
    angles = ernie.ErnieImageEmbedND3(dim=128, theta=256, axes_dim=(32, 48, 48))(ids)
    generator = torch.Generator().manual_seed(0)
    for values in sketch.VALUES:
        shape = (2, 11, 3, head_size)
        arguments = {
            x: sketch.draw(values, shape, dtype, True, generator).requires_grad_() for x in "qk"
        }
        lb.assert_bit_equal(
            results_and_gradients(ours, arguments, values),
            results_and_gradients(eager, arguments, values),
            name=values.__name__,
        )
