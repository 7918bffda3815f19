"""The spec of the chunked rule's gradients. Its one mode is a forward and a backward pass."""

from collections.abc import Iterator
from functools import partial
from random import Random

from lastbit._base.arrays import Array
from lastbit._base.foreign import Foreign, Function, Keywords
from lastbit._base.timing import Call
from lastbit._ops.spec import DTYPES, Benchmark, Contenders, Mode, Recorded, Spec, peer

from . import backward, call, cases, oracle
from .records import GdnGradients
from .spec import GDN, eager_prefill

# v stands in for the output's gradient, and the final state for its own. A trial's option
# `upstream` says which of the two results have one: "out", "state" or "both".


def _ours(upstream: str = "out", **inputs: Foreign) -> tuple[Array | None, ...]:
    _, state = call.chunk_gated_delta_rule(**inputs, output_final_state=upstream != "out")
    grad_out = None if upstream == "state" else inputs["v"]
    return backward.chunk_gated_delta_rule_backward(
        **inputs, grad_out=grad_out, grad_final_state=state
    )


def by_autograd(rule: Function, upstream: str = "out", **inputs: Foreign) -> Foreign:
    """The gradients that torch finds through `rule`, with zeros for an unused input."""
    names = [name for name in GdnGradients._fields if inputs.get(name) is not None]
    leaves = {name: inputs[name].detach().requires_grad_() for name in names}
    with peer("torch", "enable_grad")():
        out, state = rule(**inputs | leaves, output_final_state=upstream != "out")
    pairs = [] if upstream == "state" else [(out, inputs["v"])]
    if upstream != "out":
        pairs.append((state, state.detach().contiguous()))
    results, grads = zip(*pairs, strict=True)
    grad = peer("torch.autograd", "grad")
    return grad(results, list(leaves.values()), grads, materialize_grads=True)


def _draw(rng: Random) -> Keywords:
    case = GDN.modes["prefill"].draw(rng)
    # At some larger batches, a state's gradient that underflows is outside the envelope.
    return case | {"with_state": case["with_state"] and case["batch"] * case["heads"] < 45}


def _recorded() -> Iterator[Recorded]:
    both = {"upstream": "both"}
    small = {"key_size": 64, "dtype": "float32", "with_state": True}
    for i, (keys, values) in enumerate(((64, 64), (96, 192), (128, 128), (192, 96), (256, 256))):
        sizes = {"key_size": keys, "value_size": values, "with_state": True}
        grouped = {"tokens": 130, "heads": 4, "key_heads": 2, "dtype": DTYPES[i % 3]}
        yield Recorded(grouped | sizes, both)
        for tokens, heads in ((5, 3), (4, 4)):  # l2norm's sums change order at 16 rows
            yield Recorded({"tokens": tokens, "heads": heads, "dtype": "float32", **sizes}, both)
    for dtype in DTYPES:
        yield Recorded({"batch": 2, "tokens": 70, "key_size": 64, "dtype": dtype, "l2norm": False})
    yield Recorded(small | {"tokens": 70, "heads": 6, "key_heads": 1})
    for tokens in (1, 64, 65):  # the sums for beta have another order in a single chunk
        for upstream in ("out", "state", "both"):
            yield Recorded(small | {"tokens": tokens}, {"upstream": upstream})
    # So has that for k's l2norm if the state has no gradient, by the factors of 2 in the length.
    for keys in (96, 128, 256):
        for tokens, heads in ((2, 2), (3, 3), (12, 2), (30, 3), (33, 2), (44, 3)):
            yield Recorded(small | {"tokens": tokens, "heads": heads, "key_size": keys})
    # The solves change order after 8 matrices, the sum over tokens at 16, and the cumsum after 32.
    for heads, chunks in ((2, 4), (3, 3), (5, 3), (8, 2), (8, 4), (11, 3)):
        yield Recorded(small | {"tokens": 64 * chunks, "heads": heads, "decay": 0.01})
    # The sum over a state changes order at each power of two up to 16 heads, and at 8192 elements.
    for heads in (3, 4, 8, 16):
        for values in (96, 128):
            case = {"tokens": 9, "heads": heads, "value_size": values}
            yield Recorded(small | case, both)
    hard = {"tokens": 130, "heads": 4, **small}
    yield Recorded(hard | {"similarity": 0.99, "decay": 1e-4, "beta_range": [0.9, 1.0]}, both)
    yield Recorded(hard | {"decay": 40.0}, both)
    for magnitude in (1e-21, 1e-39, 1e-44):  # subnormals, and zeros of both signs
        yield Recorded(hard | {"magnitude": magnitude}, both)
        yield Recorded(hard | {"magnitude": magnitude, "heads": 2, "decay": 1.0})
    yield Recorded({"tokens": 2200, "heads": 32, "key_heads": 16}, large=True)


def _peers(inputs: Keywords) -> Contenders:
    def fla() -> Call:
        rule = peer("fla.ops.gated_delta_rule", "chunk_gated_delta_rule")
        return partial(by_autograd, rule, **inputs)

    return {
        "lastbit": lambda: partial(by_autograd, call.chunk_gated_delta_rule, **inputs),
        "FLA": fla,
    }


def _row(batch: int, tokens: int) -> Benchmark:
    case = {"batch": batch, "tokens": tokens, "heads": 32}
    return Benchmark(f"training, B{batch} T{tokens}, 32 heads", case)


_TRAINING = Mode(
    ours=_ours,
    eager=partial(by_autograd, eager_prefill),
    draw=_draw,
    recorded=list(_recorded()),
    # Eager's time grows with the square of the length, so the longest row leaves it out.
    benchmarks=[_row(1, 8192), _row(8, 2048), _row(1, 81920)._replace(contenders=_peers)],
    peers=_peers,
)
GDN_BACKWARD = Spec(
    "gated_delta_rule_backward",
    oracle.gated_delta_rule_backward,
    cases.gated_delta_rule,
    (backward.BACKWARD,),
    {"training": _TRAINING},
    gradients_of="gated_delta_rule",
)
