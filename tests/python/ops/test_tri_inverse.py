import numpy as np
import pytest
import torch

import lastbit as lb
from lastbit import cases

METHODS = ("substitution", "doubling")


def make(device="cpu", **keywords):
    return cases.to_torch(cases.tri_inverse(**keywords), device)["l"]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("size", [1, 2, 3, 16, 31, 32, 33, 64, 100, 128])
def test_accuracy_and_the_same_bits_on_any_device(method, size, device):
    keywords = {"size": size, "count": 3, "similarity": 0.9}
    inverse = lb.tri_inverse(make(device, **keywords), method=method)
    assert lb.compare(inverse, lb.oracle.tri_inverse(make(**keywords))).rel_l2_error < 1e-6
    lb.assert_bit_equal(inverse, lb.tri_inverse(**cases.tri_inverse(**keywords), method=method))


def test_substitution_follows_its_definition(device):
    l = cases.tri_inverse(count=1, size=24)["l"][0]
    expected = np.eye(24, dtype=np.float32)
    for j in range(24):  # one fused multiply-add for each term, in 64 significant bits
        below = expected[j + 1 :] - np.outer(l[j + 1 :, j].astype(np.longdouble), expected[j])
        expected[j + 1 :] = below
    lb.assert_bit_equal(lb.tri_inverse(torch.from_numpy(l).to(device)), expected)


@pytest.mark.parametrize("method", [*METHODS, "torch"])
def test_only_the_strictly_lower_part_counts_whatever_the_strides(method, device):
    l = make(device, count=12)
    expected = lb.tri_inverse(l, method=method)
    noisy = l + torch.full_like(l, torch.nan).triu()
    lb.assert_bit_equal(lb.tri_inverse(noisy, method=method), expected)
    strided = noisy.view(3, 4, 64, 64).permute(1, 0, 3, 2).contiguous().permute(1, 0, 3, 2)
    lb.assert_bit_equal(lb.tri_inverse(strided, method=method).flatten(0, 1), expected)


def test_the_own_methods_are_batch_invariant_and_torchs_is_not(device):
    l = make(device, count=20)
    for method in (*METHODS, "torch"):
        alone, together = lb.tri_inverse(l[0], method=method), lb.tri_inverse(l, method=method)[0]
        assert lb.compare(alone, together).equal == (method != "torch")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_dtypes_are_computed_in_fp32(dtype, device):
    l = make(device, dtype=dtype)
    wide = lb.tri_inverse(l.float())
    lb.assert_bit_equal(lb.tri_inverse(l), wide.to(dtype))
    lb.assert_bit_equal(lb.tri_inverse(l, dtype=torch.float32), wide)


@pytest.mark.parametrize("shape", [(0, 64, 64), (3, 0, 0)])
def test_empty_inputs(shape, device):
    assert lb.tri_inverse(torch.empty(shape, device=device)).shape == shape


def test_torchs_order_is_promised_at_64_only():
    with pytest.warns(lb.ParityWarning, match="n = 64 only"):
        lb.tri_inverse(make(size=32), method="torch")


@pytest.mark.parametrize(
    ("l", "keywords", "error", "message"),
    [
        (torch.zeros(3, 4), {}, ValueError, r"l: got shape \[3, 4\], wanted square"),
        (torch.zeros(3), {}, ValueError, r"l: got shape \[3\], wanted square"),
        (torch.zeros(129, 129), {}, ValueError, "l: got n = 129, wanted at most 128"),
        (torch.zeros(2, 2).double(), {}, TypeError, "l: got float64"),
        (torch.zeros(2, 2), {"method": "lu"}, ValueError, "method: got 'lu'"),
        (torch.zeros(2, 2), {"dtype": "int8"}, TypeError, "dtype: got 'int8'"),
        (
            torch.zeros(2, 2, requires_grad=True),
            {},
            NotImplementedError,
            "l: .* requires a gradient",
        ),
    ],
)
def test_bad_input_is_named(l, keywords, error, message):
    with pytest.raises(error, match=message):
        lb.tri_inverse(l, **keywords)


@pytest.mark.gpu
@pytest.mark.parametrize("method", ["torch", "substitution"])
def test_the_kernel_that_skips_zeros_still_makes_the_twins_nans(method):
    l = 0.1 * torch.randn(12, 64, 64, generator=torch.Generator().manual_seed(0))
    for matrix, place in enumerate([(1, 0), (31, 30), (32, 31), (63, 0), (63, 31), (40, 33)]):
        l[matrix][place] = torch.inf
    l[6] *= 1e12  # it overflows
    lb.assert_bit_equal(lb.tri_inverse(l.cuda(), method=method), lb.tri_inverse(l, method=method))
