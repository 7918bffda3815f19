"""What only a GPU can show: streams, graphs, 64-bit offsets, and indices that no check can see."""

import pytest
import torch

import lastbit as lb
from lastbit import cases
from lastbit._evidence.trials import Trial
from lastbit._ops.rope.spec import eager_rope

pytestmark = pytest.mark.gpu

TRIALS = [
    Trial("rope", {}),
    Trial("rope_backward", {}),
    Trial("prefill", {"tokens": 200, "with_state": True}),
    Trial("decode", {"tokens": 1, "with_state": True}),
    Trial("inverse", {}),
    Trial("conv", {}),
]
PAST_32_BITS = 2**31


def on_gpu(case):
    return cases.to_torch(case, "cuda")


@pytest.mark.parametrize("trial", TRIALS, ids=lambda trial: trial.op)
def test_a_captured_graph_follows_its_inputs(trial):
    """Capture fails on any synchronisation, and misses any work put on another stream."""
    inputs = trial.inputs("cuda")
    trial.ours(inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = trial.ours(inputs)
    other = Trial(trial.op, trial.case | {"seed": 1})
    for name, x in other.inputs("cuda").items():
        if isinstance(x, torch.Tensor):
            inputs[name].copy_(x)
    graph.replay()
    lb.assert_bit_equal(results, other.ours(other.inputs()))


def test_a_captured_graph_follows_new_packed_lengths():
    case = cases.gated_delta_rule(tokens=150)
    pool = cases.random((2, 2, 128, 128))
    inputs = on_gpu(case | {"initial_state": pool, "output_final_state": True})
    offsets = torch.tensor([0, 75, 150], device="cuda")
    lb.gated_delta_rule(**inputs, cu_seqlens=offsets)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = lb.gated_delta_rule(**inputs, cu_seqlens=offsets)
    offsets[1] = 1
    graph.replay()
    twin = lb.gated_delta_rule(
        **case | {"initial_state": pool}, output_final_state=True, cu_seqlens=[0, 1, 150]
    )
    lb.assert_bit_equal(results, twin)


def test_rope_past_2_to_the_31_elements():
    tokens = PAST_32_BITS // (32 * 128) + 100
    q = torch.randn(1, tokens, 32, 128, dtype=torch.bfloat16, device="cuda")
    k, cos, sin = (torch.randn_like(q[:, :, 0]) for _ in range(3))
    ours = lb.rope(q, k[:, :, None], cos, sin, 2)
    eager = eager_rope(q, k[:, :, None], cos, sin, 2)
    for a, b in zip(ours, eager, strict=True):
        assert torch.equal(a.view(torch.int16), b.view(torch.int16))


@pytest.mark.parametrize("rule", [lb.chunk_gated_delta_rule, lb.recurrent_gated_delta_rule])
def test_gdn_past_2_to_the_31_elements(rule):
    """The inputs' rows, and the state's slot, lie that far into their storage."""
    case = cases.gated_delta_rule(batch=2, tokens=70, with_state=True)
    inputs = on_gpu(case)
    storage = torch.empty(PAST_32_BITS + 2**20, dtype=torch.bfloat16, device="cuda")
    for i, name in enumerate("qkv"):
        x = inputs[name]
        inputs[name] = storage.as_strided(
            x.shape, (PAST_32_BITS, *x.stride()[1:]), i * x.numel()
        ).copy_(x)
    pool = torch.empty(PAST_32_BITS // (2 * 128 * 128) + 2, 2, 128, 128, device="cuda")
    slots = [len(pool) - 1, 0]
    pool[slots] = inputs["initial_state"]
    out, _ = rule(**inputs | {"initial_state": pool}, state_indices=slots, inplace_state=True)
    lb.assert_bit_equal((out, pool[slots]), rule(**case, output_final_state=True))


def test_inverse_past_2_to_the_31_elements():
    few = cases.tri_inverse(count=16, dtype="bfloat16")["l"]
    l = on_gpu({"l": few})["l"].repeat(PAST_32_BITS // few.size + 1, 1, 1)
    for method in ("substitution", "doubling"):
        lb.assert_bit_equal(
            lb.tri_inverse(l, method=method)[-16:], lb.tri_inverse(few, method=method)
        )


@pytest.mark.parametrize(
    ("batch", "tokens", "offsets"),
    [(1, 4500, None), (5, 700, None), (1, 4500, [0, 100, 100, 2300, 2301, 4500])],
)
def test_work_cut_into_segments_equals_the_twin(batch, tokens, offsets):
    case = cases.gated_delta_rule(batch=batch, tokens=tokens, heads=96, key_heads=2, decay=1e-3)
    options = {"output_final_state": True, "cu_seqlens": offsets}
    lb.assert_bit_equal(
        lb.chunk_gated_delta_rule(**on_gpu(case), **options),
        lb.chunk_gated_delta_rule(**case, **options),
    )


@pytest.mark.parametrize("heads", [16, 32, 64, 128])
@pytest.mark.parametrize("sizes", [(128, 128), (64, 128), (96, 192), (256, 128), (40, 120)])
@pytest.mark.parametrize("layout", ["plain", "transposed", "float32"])
@pytest.mark.filterwarnings("ignore::lastbit.ParityWarning")
def test_prefill_equals_the_twin_however_the_heads_are_shared_out(heads, sizes, layout):
    case = cases.gated_delta_rule(
        tokens=331,
        heads=heads,
        key_heads=2,
        key_size=sizes[0],
        value_size=sizes[1],
        dtype="float32" if layout == "float32" else "bfloat16",
        with_state=True,
    )
    inputs = on_gpu(case)
    if layout == "transposed":  # as HF's layer passes them
        inputs |= {x: inputs[x].movedim(1, 3).contiguous().movedim(3, 1) for x in "qkv"}
    lb.assert_bit_equal(
        lb.chunk_gated_delta_rule(**inputs, output_final_state=True),
        lb.chunk_gated_delta_rule(**case, output_final_state=True),
    )


@pytest.mark.parametrize("heads", [(4, 2), (3, 2), (6, 1)])
@pytest.mark.parametrize("tokens", [1027, 8195])
@pytest.mark.parametrize("head_major", [False, True])
def test_rope_equals_the_twin_across_stretches_of_tokens(heads, tokens, head_major):
    case = cases.rope(
        batch=3, tokens=tokens, heads=heads[0], key_heads=heads[1], head_size=48, rotary_size=32
    )
    inputs = on_gpu(case)
    if head_major:
        inputs |= {x: inputs[x].contiguous() for x in "qk"}
    lb.assert_bit_equal(lb.rope(**inputs), lb.rope(**case))


@pytest.mark.parametrize("bad", [-1, 8, 2**40])
def test_a_position_out_of_range_makes_its_rows_nan(bad):
    case = on_gpu(cases.rope(tokens=8, rotary_size=32))
    case |= {"cos": case["cos"][0], "sin": case["sin"][0]}
    positions = torch.arange(8, device="cuda")[None]
    expected = lb.rope(**case, positions=positions, check_positions=True)
    positions[0, 3] = bad
    for x in expected:
        x[:, :, 3] = torch.nan
    lb.assert_bit_equal(lb.rope(**case, positions=positions), expected)
    with pytest.raises(ValueError, match=f"positions: got {bad}"):
        lb.rope(**case, positions=positions, check_positions=True)


@pytest.mark.parametrize("rule", [lb.chunk_gated_delta_rule, lb.recurrent_gated_delta_rule])
@pytest.mark.parametrize(
    "offsets", [[0, 9, 5], [1, 2, 5], [0, 2, 4], [0, -(2**40), 5], [0, 2, 2**40]]
)
def test_bad_offsets_give_nan_and_leave_the_pool_alone(rule, offsets):
    pool = torch.ones(2, 2, 128, 128, device="cuda")
    case = on_gpu(cases.gated_delta_rule(tokens=5)) | {"initial_state": pool}
    out, _ = rule(**case, cu_seqlens=offsets, inplace_state=True)
    assert out.isnan().all()
    assert (pool == 1).all()


@pytest.mark.parametrize("rule", [lb.chunk_gated_delta_rule, lb.recurrent_gated_delta_rule])
def test_a_slot_past_the_pool_gives_nan(rule):
    storage = torch.ones(3, 2, 128, 128, device="cuda")
    case = on_gpu(cases.gated_delta_rule(batch=2, tokens=3)) | {"initial_state": storage[:2]}
    out, _ = rule(**case, state_indices=[2, 0], inplace_state=True)
    assert out[0].isnan().all()
    assert out[1].isfinite().all()
    assert (storage[1:] == 1).all()


def test_mixed_devices_are_refused():
    case = cases.to_torch(cases.rope())
    with pytest.raises(
        ValueError, match="cos: got an array on the CPU, wanted it on cuda:0 like q"
    ):
        lb.rope(**case | {name: case[name].cuda() for name in "qk"})


def test_the_older_profile_has_no_kernel():
    with pytest.raises(ValueError, match=r"profile: got hf-4\.57-hopper, which has no GPU kernel"):
        lb.chunk_gated_delta_rule(**on_gpu(cases.gated_delta_rule()), profile="hf-4.57-hopper")


def test_oracles_answer_on_the_inputs_device():
    assert lb.oracle.tri_inverse(**on_gpu(cases.tri_inverse(count=1))).is_cuda
