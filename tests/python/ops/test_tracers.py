"""Under each of torch's tracers, a call of any op is recorded or refused."""

import warnings

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.jit._trace import trace as jit_trace  # new releases no longer export it
from torch.utils._python_dispatch import TorchDispatchMode

import lastbit as lb
from lastbit._evidence.trials import Trial, results_in
from lastbit._ops.registry import MODES, SPEC_OF_MODE

REFUSALS = (NotImplementedError, TypeError, ValueError, RuntimeError)
YARN = {"head_dim": 6, "rope_theta": 1e4, "max_position_embeddings": 9}
YARN["rope_scaling"] = {"type": "yarn", "factor": 2}


def on_tensors(function, op, case):
    """`function` as a function of tensors alone, and two sets of them with other values."""
    first, second = (Trial(op, case | {"seed": seed}).inputs("cpu") for seed in (0, 1))
    names = [name for name, x in first.items() if torch.is_tensor(x)]

    def call(*tensors):
        return results_in(function(**first | dict(zip(names, tensors, strict=True))))

    return call, *([inputs[name] for name in names] for inputs in (first, second))


def smallest(op):
    """Among the first recorded trials, that with the fewest elements."""
    cases = [each.case for each in MODES[op].recorded[:3]]
    sizes = [sum(getattr(x, "size", 0) for x in Trial(op, c).inputs().values()) for c in cases]
    return cases[sizes.index(min(sizes))]


def rotate_in_place(q, k, **rest):
    q, k = q.clone(), k.clone()
    lb.rope(q, k, **rest, inplace=True)
    return q, k


def decode_in_place(initial_state, **rest):
    state = initial_state.clone()
    return lb.gated_delta_rule(**rest, initial_state=state, inplace_state=True)[0], state


STEP = {"tokens": 1, "key_size": 64, "with_state": True}
RECORDED = {op: on_tensors(mode.ours, op, smallest(op)) for op, mode in MODES.items()} | {
    "rope in place": on_tensors(rotate_in_place, "rope", {"tokens": 2}),
    "decode in place": on_tensors(decode_in_place, "decode", STEP),
    "conv in place": on_tensors(MODES["conv"].ours, "conv", {"tokens": 1, "with_state": True}),
    "tables": (
        lambda x: lb.rope_tables(YARN, x),
        [torch.tensor([[1, 2]])],
        [torch.tensor([[5, 7]])],
    ),
}
REFUSED = {
    f"oracle of {op}": on_tensors(SPEC_OF_MODE[op].oracle, op, smallest(op))
    for op in ("rope", "decode", "inverse", "conv")
} | {
    "simulated rule": on_tensors(lb.simulate.gated_delta_rule, "prefill", STEP),
    "simulated inverse": on_tensors(lb.simulate.tri_inverse, "inverse", {"count": 1}),
}


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, tensors):
        return self.function(*tensors)


def exported(function, tensors, strict=False):
    program = torch.export.export(Calling(function), (tensors,), strict=strict).module()
    return lambda *others: program(list(others))


def spread(function, tensors):
    """make_fx cannot take `*args`."""
    traced = function(tensors)
    return lambda *others: traced(list(others))


TRACERS = {
    "jit.trace": lambda f, x: jit_trace(f, tuple(x), check_trace=False),
    "make_fx": lambda f, x: spread(make_fx(Calling(f)), x),
    "make_fx on fakes": lambda f, x: spread(make_fx(Calling(f), tracing_mode="symbolic"), x),
    "make_fx before dispatch": lambda f, x: spread(make_fx(Calling(f), pre_dispatch=True), x),
    "export": exported,
}


def mapped(function, _):
    return lambda *x: tuple(y[0] for y in torch.vmap(function)(*(each[None] for each in x)))


def symbolic(function, tensors):
    def root(a, b, c, d, e, f, g, h, i, j):
        return function(*(a, b, c, d, e, f, g, h, i, j)[: len(tensors)])

    traced = torch.fx.symbolic_trace(root)
    return lambda *x: traced(*x, *[None] * (10 - len(x)))


TRANSFORMS = {
    "vmap": mapped,
    "functionalize": lambda f, _: torch.func.functionalize(f),
    "fx.symbolic_trace": symbolic,
}


@pytest.fixture(autouse=True)
def _quiet_tracers():
    warnings.simplefilter("ignore", DeprecationWarning)
    warnings.simplefilter("ignore", torch.jit.TracerWarning)


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", RECORDED)
def test_a_trace_computes_from_its_new_inputs(name, tracer):
    function, first, second = RECORDED[name]
    lb.assert_bit_equal(TRACERS[tracer](function, first)(*second), function(*second))


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", REFUSED)
def test_what_has_no_operator_is_refused(name, tracer):
    function, first, _ = REFUSED[name]
    with pytest.raises(NotImplementedError, match="cannot be recorded"):
        TRACERS[tracer](function, first)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("name", RECORDED | REFUSED)
def test_a_transform_is_right_or_refused(name, transform):
    function, first, second = (RECORDED | REFUSED)[name]
    try:
        results = TRANSFORMS[transform](function, first)(*second)
    except REFUSALS:
        return
    lb.assert_bit_equal(results, function(*second))


@pytest.mark.parametrize("name", RECORDED)
def test_fake_tensors_get_the_real_shapes_inside_their_mode_and_outside(name):
    function, tensors, _ = RECORDED[name]
    expected = [(y.shape, y.dtype) for y in function(*tensors)]
    with FakeTensorMode() as mode:
        fakes = list(map(mode.from_tensor, tensors))
        assert [(y.shape, y.dtype) for y in function(*fakes)] == expected
    assert [(y.shape, y.dtype) for y in function(*fakes)] == expected


@pytest.mark.parametrize("name", RECORDED | REFUSED)
def test_a_tensor_without_memory_is_refused_beside_real_ones(name):
    function, tensors, _ = (RECORDED | REFUSED)[name]
    for i, x in enumerate(tensors):
        for hollow in [x.to("meta")] + ([FakeTensorMode().from_tensor(x)] if i else []):
            with pytest.raises((*REFUSALS, AssertionError)):
                function(*tensors[:i], hollow, *tensors[i + 1 :])


class Listing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.seen.add(operator.namespace)
        return operator(*args, **kwargs or {})


@pytest.mark.parametrize("name", RECORDED | REFUSED)
def test_a_dispatch_mode_sees_each_op_and_changes_no_result(name):
    function, tensors, _ = (RECORDED | REFUSED)[name]
    with Listing() as mode:
        results = function(*tensors)
    lb.assert_bit_equal(results, function(*tensors))
    assert ("lastbit" in mode.seen) == (name in RECORDED)


@pytest.mark.parametrize("name", [name for name in RECORDED if name != "tables"])
@pytest.mark.parametrize("inner", [lambda f: f, lambda f: mapped(f, None)])
def test_a_tangent_is_never_dropped(name, inner):
    function, first, second = RECORDED[name]
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda x: inner(function)(x, *first[1:]), (first[0],), (second[0],))


def test_a_trace_does_not_keep_the_length_of_dynamic_scaling():
    config = YARN | {"rope_scaling": {"type": "dynamic", "factor": 2}}
    with pytest.raises(ValueError, match="seq_len: got None"):
        jit_trace(lambda x: lb.rope_tables(config, x), torch.tensor([1]))


def test_tables_from_inference_mode_serve_training_in_place():
    case = lb.cases.to_torch(lb.cases.rope(tokens=2))
    with torch.inference_mode():
        tables = {name: case[name].clone() for name in ("cos", "sin")}

    def results(inputs):
        q = case["q"].clone().requires_grad_()
        rotated, _ = rotate_in_place(**inputs | {"q": q})
        return rotated, *torch.autograd.grad(rotated, q, case["k"])

    lb.assert_bit_equal(results(case | tables), results(case))
