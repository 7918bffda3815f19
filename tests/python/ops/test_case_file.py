import numpy as np
import pytest
import safetensors.numpy

import lastbit as lb
from lastbit import cases
from lastbit._ops.registry import SPECS


@pytest.mark.parametrize("op", [name for name in SPECS if name in cases.__all__])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_a_case_comes_back_with_its_bits_and_order(tmp_path, op, dtype):
    case = getattr(cases, op)(dtype=dtype)
    loaded = cases.load(cases.save(tmp_path / "new" / "a.safetensors", op, case, label="<é> 3"))
    assert (loaded.op, loaded.label, list(loaded.inputs)) == (op, "<é> 3", list(case))
    for name, x in case.items():
        if isinstance(x, np.ndarray):
            y = loaded.inputs[name]
            assert (y.dtype, y.shape, y.tobytes()) == (x.dtype, x.shape, x.tobytes())
        else:
            assert loaded.inputs[name] == x


def test_tensors_are_saved_as_their_arrays(tmp_path):
    case = cases.rope(tokens=3)
    tensors = cases.to_torch(case)
    tensors["q"].requires_grad_()
    loaded = cases.load(cases.save(tmp_path / "a", "rope", tensors))
    lb.assert_bit_equal(loaded.inputs["q"], case["q"])


@pytest.mark.parametrize("dtype", [np.float16, np.dtype("float16"), "float16"])
def test_a_pools_dtype_is_saved_by_name(tmp_path, dtype):
    path = cases.save(tmp_path / "a", "gdn_decode_step", {"state_dtype": dtype})
    assert cases.load(path).inputs == {"state_dtype": "float16"}


def test_a_refused_case_leaves_the_old_file(tmp_path):
    path = cases.save(tmp_path / "a", "tri_inverse", cases.tri_inverse(size=2), label="old")
    with pytest.raises(TypeError, match=r"case\['l'\]: got object"):
        cases.save(path, "tri_inverse", {"l": object()})
    with pytest.raises(ValueError, match="op: got 'gdn'"):
        cases.save(path, "gdn", {})
    with pytest.raises(TypeError, match="case: got the key 1"):
        cases.save(path, "tri_inverse", {1: 2})
    with pytest.raises(IsADirectoryError, match="got a folder, wanted the path of a file"):
        cases.save(tmp_path, "tri_inverse", cases.tri_inverse(size=2))
    assert cases.load(path).label == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_bad_files_are_named(tmp_path):
    path = tmp_path / "a.safetensors"
    with pytest.raises(FileNotFoundError, match=r"a\.safetensors"):
        cases.load(path)
    cases.save(path, "rope", cases.rope(tokens=3))
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ValueError, match=r"a\.safetensors: got a truncated"):
        cases.load(path)
    for metadata, message in [
        (None, "got the format None"),
        ({"format": "lastbit-case", "version": "2"}, "got version 2 of lastbit-case"),
        ({"format": "lastbit-case", "version": "1"}, "got a damaged case"),
    ]:
        safetensors.numpy.save_file({"l": np.zeros(1)}, path, metadata)
        with pytest.raises(ValueError, match=message):
            cases.load(path)
