"""Applying RoPE is the same arithmetic on any device, so live HF is the reference here too."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import lastbit as lb
from lastbit import cases
from lastbit._base.arrays import to_numpy
from lastbit._ops.rope.spec import eager_rope

DTYPES = ("bfloat16", "float16", "float32")
PAIRINGS = ("half", "adjacent", "adjacent_to_half")
ROUNDINGS = ("step", "wide", "addcmul", "addcmul_cos", "fma", "fma_cos", "complex", "once")


def make(device="cpu", **keywords):
    return cases.to_torch(
        cases.rope(**{"batch": 2, "tokens": 9, "key_heads": 2} | keywords), device
    )


def with_gradients(function, case, **keywords):
    q, k = (case[name].detach().requires_grad_() for name in "qk")
    results = function(**case | {"q": q, "k": k}, **keywords)
    upstream = [x.detach().flip(-1) for x in results]
    return *results, *torch.autograd.grad(results, (q, k), upstream)


@given(
    dtype=st.sampled_from(DTYPES),
    table_dtype=st.sampled_from(DTYPES),
    pairs=st.integers(1, 20),
    tail=st.integers(0, 9),
    table_batch=st.sampled_from([1, 2]),
    unsqueeze_dim=st.sampled_from([1, 2]),
    magnitude=st.sampled_from([1, 1e-7, 1e-40, 1.8e4]),
)
def test_forward_and_backward_have_eagers_bits(pairs, tail, **keywords):
    case = make(head_size=2 * pairs + tail, rotary_size=2 * pairs, angles="lanes", **keywords)
    lb.assert_bit_equal(with_gradients(lb.rope, case), with_gradients(eager_rope, case))


def test_the_three_roundings_of_eager_are_not_one():
    x = torch.tensor([1.0, 3.0], dtype=torch.bfloat16).view(1, 1, 1, 2)
    cos, sin = (f(torch.ones(1, 1, 2)).bfloat16() for f in (torch.cos, torch.sin))
    assert lb.rope(x, x, cos, sin)[0].flatten()[0] == -1.9765625
    assert lb.rope(x, x, cos, sin, rounding="once")[0].flatten()[0] == -1.984375


@pytest.mark.parametrize("rounding", ROUNDINGS[:-1])
@pytest.mark.parametrize("dtype", DTYPES)
def test_each_rounding_follows_its_formula(rounding, dtype, device):
    case = cases.rope(
        dtype=dtype, table_dtype=dtype if rounding == "step" else "float32", angles="lanes"
    )
    narrow = case["q"].dtype
    # 64 significant bits hold these sums of 48-bit products closely enough for a fixed seed.
    x, c, s = (case[name].astype(np.float32).astype(np.longdouble) for name in ("q", "cos", "sin"))
    xc, zs = x * c[:, None], np.concatenate([-x[..., 32:], x[..., :32]], -1) * s[:, None]

    def fl(y):
        return y.astype(np.float32)

    def r(y):
        return fl(y).astype(narrow).astype(np.float32)

    expected = {
        "step": r(xc) + r(zs),
        "wide": fl(xc) + fl(zs),
        "addcmul": r(xc) + zs,
        "addcmul_cos": xc + r(zs),
        "fma": fl(xc) + zs,
        "fma_cos": xc + fl(zs),
        "complex": np.where(np.arange(64) < 32, xc + fl(zs), fl(xc) + zs),
    }[rounding]
    got = lb.rope(**cases.to_torch(case, device), rounding=rounding)[0]
    lb.assert_bit_equal(got, fl(expected).astype(narrow))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_complex_and_addcmul_are_torchs_on_the_gpu(dtype):
    case = make("cuda", dtype=dtype, table_dtype="float32", angles="pairs", tokens=300)

    def by_complex_product(q, k, cos, sin, unsqueeze_dim):
        turn = torch.complex(cos, sin).unsqueeze(unsqueeze_dim)
        pairs = (torch.view_as_complex(x.float().unflatten(-1, (-1, 2))) for x in (q, k))
        return tuple(torch.view_as_real(z * turn).flatten(-2).to(q.dtype) for z in pairs)

    recipe = {"pairing": "adjacent", "table": "pair", "rounding": "complex", "grad_zeros": "keep"}
    lb.assert_bit_equal(
        with_gradients(lb.rope, case, **recipe), with_gradients(by_complex_product, case)
    )

    case = make("cuda", dtype=dtype, tokens=300)
    q, cos, sin = case["q"], case["cos"][:, None], case["sin"][:, None]
    partner = torch.cat([-q[..., 32:], q[..., :32]], -1)
    lb.assert_bit_equal(
        lb.rope(**case, rounding="addcmul")[0], torch.addcmul(q * cos, partner, sin)
    )


@pytest.mark.parametrize(
    ("pairing", "table", "rotated", "size"),
    list(itertools.product(PAIRINGS, ("lane", "pair", "doubled"), ("front", "back"), (64, 39))),
)
def test_one_rounding_equals_the_oracle_in_every_layout(pairing, table, rotated, size, device):
    recipe = {"pairing": pairing, "table": table, "rotated": rotated, "negate_sin": size == 39}
    recipe |= {"rounding": "once", "grad_zeros": "keep", "round_tables": rotated == "back"}
    angles = "lanes" if table == "lane" else "pairs"
    case = make(device, head_size=size, rotary_size=32, angles=angles, table_dtype="float32")
    arguments = case.values()
    lb.assert_bit_equal(
        lb.rope(*arguments, **recipe), lb.oracle.rope(*arguments, dtype="bfloat16", **recipe)
    )
    lb.assert_bit_equal(
        lb.rope_backward(*arguments, **recipe),
        lb.oracle.rope_backward(*arguments, dtype="bfloat16", **recipe),
    )


def test_one_rounding_sees_a_tiny_term_beside_a_tie(device):
    # 1.0625^2 lies midway between two BF16 values, and 2^-120 is far below double's reach.
    q = torch.tensor([[1.0625, -(2.0**-60)], [1.0625, 2.0**-60]]).bfloat16().to(device)
    cos, sin = (torch.full((2,), x).bfloat16().to(device) for x in (1.0625, 2.0**-60))
    for result in (
        lb.rope(q, None, cos, sin, 0, rounding="once"),
        lb.oracle.rope(q, None, cos, sin, 0, dtype="bfloat16"),
    ):
        assert result[0][:, 0].tolist() == [1.1328125, 1.125]


@pytest.mark.parametrize("heads", [1, 7])
def test_long_inputs_and_mixed_dtypes(heads, device):
    case = make(device, tokens=1200, heads=heads, key_heads=5, head_size=96, rotary_size=32)
    lb.assert_bit_equal(lb.rope(**case), eager_rope(**case))
    case["k"] = case["k"][..., :64].float()
    lb.assert_bit_equal(lb.rope(**case), eager_rope(**case))


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.contiguous(),
        lambda x: x.repeat_interleave(2, -1)[..., ::2],
        lambda x: torch.cat([x, x], -1)[..., 1:65],
        lambda x: x.mT.contiguous().mT,
        lambda x: x[:1].expand_as(x),
    ],
)
def test_strides_do_not_matter(view, device):
    case = make(device)
    case |= {name: view(case[name]) for name in ("q", "k", "cos", "sin")}
    lb.assert_bit_equal(lb.rope(**case), eager_rope(**case))


def test_numpy_in_numpy_out_also_reversed_and_from_a_file(tmp_path):
    case = cases.rope()
    expected = lb.rope(**cases.to_torch(case))
    np.save(tmp_path / "q.npy", case["q"][:, ::-1])
    q, k = lb.rope(**case | {"q": np.load(tmp_path / "q.npy")[:, ::-1]})
    assert isinstance(q, np.ndarray)
    assert q.dtype == case["q"].dtype
    lb.assert_bit_equal((q, k), expected)


@pytest.mark.parametrize(
    ("q_shape", "table_shape", "unsqueeze_dim"),
    [
        ((5, 3, 8), (5, 8), 1),
        ((5, 3, 8), (5, 8), -2),
        ((2, 3, 5, 8), (5, 8), 0),
        ((2, 3, 5, 8), (2, 1, 8), 1),
    ],
)
def test_tables_broadcast_as_in_hf(q_shape, table_shape, unsqueeze_dim, device):
    arrays = [
        torch.randn(shape, device=device) for shape in (q_shape, q_shape, table_shape, table_shape)
    ]
    lb.assert_bit_equal(lb.rope(*arrays, unsqueeze_dim), eager_rope(*arrays, unsqueeze_dim))


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_positions_gather_the_tables(index_dtype, device):
    case = make(device)
    positions = torch.tensor(
        [[0, 1, 2, 0, 1, 8, 7, 7, 3], [8] * 9], dtype=index_dtype, device=device
    )
    tables = {name: case[name][0] for name in ("cos", "sin")}
    gathered = {name: table[positions] for name, table in tables.items()}
    lb.assert_bit_equal(
        with_gradients(lb.rope, case | tables, positions=positions),
        with_gradients(eager_rope, case | gathered),
    )


def test_in_place_on_one_fused_projection_with_gradients(device):
    case = make(device, unsqueeze_dim=2, rotary_size=32)
    source = torch.cat([case["q"], case["k"], case["k"]], 2).requires_grad_()

    def run(function, **keywords):
        fused = source * 1
        q, k = function(fused[:, :, :4], fused[:, :, 4:6], case["cos"], case["sin"], 2, **keywords)
        whole = fused if keywords else torch.cat([q, k, fused[:, :, 6:]], 2)
        return whole, *torch.autograd.grad(whole, source, source.detach())

    lb.assert_bit_equal(run(lb.rope, inplace=True), run(eager_rope))


def test_a_broadcast_gradient_and_an_unused_result(device):
    case = make(device)
    grads = []
    for function in (lb.rope, eager_rope):
        q, k = (case[name].detach().requires_grad_() for name in "qk")
        function(**case | {"q": q, "k": k})[1].sum().backward()
        grads.append((q.grad, k.grad))
    lb.assert_bit_equal(*grads)


def test_nan_and_infinity_spread_as_in_eager(device):
    case = make(device, rotary_size=32)
    case["q"][0, 0, 0, [0, 40]] = torch.nan
    case["q"][0, 0, 1, [1, 17]] = torch.inf
    lb.assert_bit_equal(lb.rope(**case), eager_rope(**case))


@pytest.mark.parametrize("empty", ["batch", "tokens", "heads", "key_heads", "rotary_size"])
def test_empty_inputs(empty, device):
    case = make(device, **{empty: 0})
    lb.assert_bit_equal(lb.rope(**case), eager_rope(**case))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda c: {"q": c["q"].double()}, TypeError, "q: got float64, wanted bfloat16"),
        (lambda c: {"q": c["q"].to(torch.int8)}, TypeError, "q: got dtype torch.int8"),
        (lambda c: {"q": [1.0]}, TypeError, "q: got list, wanted a torch tensor or a NumPy array"),
        (lambda c: {"q": c["q"].to("meta")}, ValueError, "q: got a tensor on meta"),
        (lambda c: {"q": c["q"].to_sparse()}, TypeError, "q: got a tensor without plain strided"),
        (
            lambda c: {"q": c["q"][None]},
            ValueError,
            r"q: got shape \[1, 2, 4, 9, 64\], wanted 2 to 4",
        ),
        (
            lambda c: {"k": c["k"][:, :, :3]},
            ValueError,
            "k: got shape .* wanted the batch and tokens",
        ),
        (
            lambda c: {"k": c["k"][..., :32]},
            ValueError,
            "width of 64, wanted at most k's head size of 32",
        ),
        (lambda c: {"sin": c["sin"].float()}, TypeError, "sin: got float32, wanted bfloat16"),
        (
            lambda c: {"sin": c["sin"][:1]},
            ValueError,
            r"sin: got shape \[1, 9, 64\], wanted \[2, 9, 64\]",
        ),
        (lambda c: {n: c[n][..., :7] for n in ("cos", "sin")}, ValueError, "odd rotary width of 7"),
        (
            lambda c: {"unsqueeze_dim": 2, "k": None},
            ValueError,
            r"cos: got shape .* leading axes \[2, 4\]",
        ),
        (lambda c: {"unsqueeze_dim": 3}, ValueError, "unsqueeze_dim: got 3, wanted 0 to 2"),
        (lambda c: {"unsqueeze_dim": "1"}, TypeError, "unsqueeze_dim: got str, wanted an integer"),
        (lambda c: {"pairing": "neox"}, ValueError, "pairing: got 'neox', wanted one of 'half'"),
        (
            lambda c: {"k": c["q"][:, :2], "inplace": True},
            ValueError,
            "k's output: .* overlaps q's output",
        ),
        (
            lambda c: {"k": c["k"][:1].expand(2, -1, -1, -1), "inplace": True},
            ValueError,
            "elements overlap",
        ),
        (lambda c: {"cos": c["q"][:, 0], "inplace": True}, ValueError, "overlaps cos"),
        (lambda c: {"pairing": "adjacent_to_half", "inplace": True}, ValueError, "moves lanes"),
        (lambda c: {"q": c["q"].requires_grad_(), "inplace": True}, ValueError, "q: got a leaf"),
        (
            lambda c: {"cos": c["cos"].requires_grad_()},
            NotImplementedError,
            "cos: .* requires a gradient",
        ),
        (
            lambda c: {"cos": c["cos"][0], "sin": c["sin"][0], "positions": [[9]], "inplace": True},
            ValueError,
            "positions: got 9 at token 0 of row 0, wanted 0 to 8",
        ),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(change, error, message):
    case = make()
    with pytest.raises(error, match=message):
        lb.rope(**case | change(case))
    lb.assert_bit_equal((case["q"], case["k"]), (make()["q"], make()["k"]))


def test_odd_numpy_arrays_are_refused():
    case = cases.rope(dtype="float32")
    with pytest.raises(TypeError, match="q: got dtype >f4, wanted this machine's byte order"):
        lb.rope(**case | {"q": case["q"].astype(">f4")})
    case["q"].flags.writeable = False
    with pytest.raises(ValueError, match="q: got a read-only array"):
        lb.rope(**case, inplace=True)
    assert to_numpy(lb.rope(**case)[0]).flags.writeable
