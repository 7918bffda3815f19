"""Whatever kind of object a kernel returns, there is a verdict."""

import numpy as np
import pytest
import torch

import lastbit as lb
from lastbit._base.arrays import to_torch

QUIET = {"arrays": "numpy", "sizes": 16, "save_to": False, "progress": False, "quick": True}


class Opaque:
    """An array that NumPy cannot read, as MLX's is in BF16."""

    def __init__(self, x):
        self.shape, self.dtype, self.tolist = x.shape, f"other.{x.dtype}", x.astype(float).tolist

    def __array__(self, *_, **__):
        raise RuntimeError("no buffer")


def check(change, dtype="float32"):
    return lb.check("tri_inverse", lambda l: change(lb.tri_inverse(l)), dtypes=dtype, **QUIET)


@pytest.mark.parametrize(
    ("change", "dtype"),
    [
        (lambda x: x.astype(">f4"), "float32"),
        (lambda x: x.astype(">f8"), "float32"),
        (lambda x: np.asfortranarray(x), "float32"),
        (
            lambda x: np.frombuffer(b"." + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
            "float32",
        ),
        (np.ma.masked_array, "float32"),
        (lambda x: torch.nn.Parameter(to_torch(x)), "float32"),
        (lambda x: x.view("V2"), "bfloat16"),
        (Opaque, "bfloat16"),
    ],
)
def test_right_values_pass_in_any_container(change, dtype):
    check(change, dtype).assert_ok()


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.astype(complex),
        lambda x: x.astype(object),
        lambda x: x.astype(str),
        lambda x: x > 0,
        lambda x: x.tolist(),
        lambda x: {"inverse": x},
        lambda x: (y for y in x),
        lambda x: type("Shapely", (), {"shape": x.shape})(),
        lambda x: to_torch(x).to(torch.float8_e4m3fn),
        lambda x: to_torch(x).to("meta"),
        lambda x: to_torch(x).to_sparse(),
    ],
)
def test_what_is_no_array_of_floats_is_a_wrong_return(change):
    assert [finding.name for finding in check(change).findings] == ["wrong return"]


def test_another_librarys_state_is_handed_back_as_the_kernels_kind_of_array():
    def kernel(q, k, v, **options):
        out, state = lb.recurrent_gated_delta_rule(q, k, v, **options)
        return Opaque(out), state if state is None else Opaque(state)

    case = lb.cases.Case("gated_delta_rule", "", lb.cases.gated_delta_rule(tokens=3, key_size=8))
    lb.checker.replay(case, kernel, arrays="numpy", max_tokens=1).assert_ok()
