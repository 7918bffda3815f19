"""No bit depends on the number of threads or on the instruction set."""

import functools
import hashlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import lastbit as lb
from lastbit import _core, cases, oracle, simulate


def results():
    """Large enough to be split among threads, with sizes that leave a part of a vector over."""
    config = {"head_dim": 64, "rope_theta": 1e6}
    yield "tables", lb.rope_tables(config, np.arange(0, 900_000, 999)[None], "float32")
    for dtype in ("bfloat16", "float16", "float32"):
        rope = cases.rope(tokens=601, head_size=90, rotary_size=74, dtype=dtype)
        for rounding in ("step", "fma", "once"):
            yield f"rope {rounding} {dtype}", lb.rope(**rope, rounding=rounding)
        yield f"rope backward {dtype}", lb.rope_backward(*rope.values())
        conv = cases.causal_conv1d(tokens=301, channels=131, dtype=dtype)
        yield f"conv {dtype}", [lb.causal_conv1d(**conv)]
    yield "oracle rope", oracle.rope(**rope)
    yield "oracle conv", [oracle.causal_conv1d(**conv)]
    yield "compare", [np.array(lb.compare(rope["q"], rope["k"]).rel_l2_error)]

    gdn = cases.gated_delta_rule(tokens=70, heads=3, key_heads=1, key_size=64, with_state=True)
    odd = cases.gated_delta_rule(tokens=70, heads=3, key_size=67, value_size=45, dtype="float16")
    final = {"output_final_state": True}
    for profile in ("hf-5.17-hopper", "hf-4.57-hopper", "invariant-1"):
        for rule in (lb.chunk_gated_delta_rule, lb.recurrent_gated_delta_rule):
            case = odd if profile == "invariant-1" else gdn
            yield f"{rule.__name__} {profile}", rule(**case, **final, profile=profile)
    plan = {"operands": "tf32", "accumulate": "float16", "state": "bfloat16"}
    yield "simulated stages", simulate.gated_delta_rule_stages(**odd, **plan).values()
    yield "oracle gdn", oracle.gated_delta_rule(**odd, **final)
    yield "oracle gradients", oracle.gated_delta_rule_backward(**gdn, grad_out=gdn["v"])
    yield "oracle stages", oracle.gated_delta_rule_stages(**odd).values()
    small = cases.gated_delta_rule(tokens=20, heads=3, key_size=5)
    yield "oracle errors", oracle.gated_delta_rule(**small, **final, estimate_error=True).error

    l = cases.tri_inverse(count=12)["l"]
    yield "inverse", [lb.tri_inverse(l, method=m) for m in ("substitution", "doubling", "torch")]
    yield "oracle inverse", [oracle.tri_inverse(l), oracle.condition_number(l)]


def digests():
    return {
        name: [hashlib.sha256(x.tobytes()).hexdigest() for x in arrays]
        for name, arrays in results()
    }


@functools.cache
def digests_with(threads):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LASTBIT_NUM_THREADS", threads)
        return digests()


@pytest.mark.parametrize("threads", ["2", "7", ""])
def test_any_number_of_threads(threads):
    assert digests_with(threads) == digests_with("1")


@pytest.mark.parametrize("limit", ["baseline", "avx2"])
def test_a_lesser_instruction_set(limit):
    if _core.cpu_instruction_set() in ("baseline", limit):
        pytest.skip("this process has no better instruction set to compare with")
    environment = os.environ | {"LASTBIT_CPU_ISA": limit}
    printed = subprocess.check_output([sys.executable, __file__], env=environment)
    assert json.loads(printed) == [limit, digests_with("1")]


@pytest.mark.parametrize("text", ["0", "-1", "1025", "two", "2.5", "4 cores"])
@pytest.mark.parametrize("op", [lb.tri_inverse, oracle.tri_inverse])
def test_a_bad_number_of_threads_is_named(op, text, monkeypatch):
    monkeypatch.setenv("LASTBIT_NUM_THREADS", text)
    with pytest.raises(ValueError, match=f"LASTBIT_NUM_THREADS: got '{text}', wanted 1 to 1024"):
        op(np.zeros((2, 2), np.float32))


if __name__ == "__main__":
    print(json.dumps([_core.cpu_instruction_set(), digests()]))
