"""The gates' spec."""

from random import Random

from lastbit._base.arrays import Array
from lastbit._base.foreign import Foreign, Keywords
from lastbit._ops.spec import DTYPES, Benchmark, Mode, Recorded, Spec

from . import call, cases, oracle


def eager_gates(
    a: Array, b: Array, A_log: Array, dt_bias: Array, **options: Foreign
) -> tuple[Array, Array]:
    return call.in_torch(call.GateInputs(a, b, A_log, dt_bias), call.GateOptions(**options))


def _draw(rng: Random) -> Keywords:
    return {
        "batch": rng.randint(1, 3),
        "tokens": rng.choice([1, rng.randint(2, 300)]),
        "heads": rng.choice([1, 3, 32]),
        "channels": rng.choice([None, None, 5, 128]),
        "parameter_dtype": rng.choice([None, "float32"]),
        "magnitude": rng.choice([1e-3, 2, 10, 40]),
    }


_KINDS: tuple[tuple[Keywords, Keywords], ...] = (
    ({}, {}),
    ({"magnitude": 40, "parameter_dtype": "float32"}, {"beta_factor": 2.0}),
    ({"magnitude": 10, "channels": 16}, {"softplus": "log"}),
    ({"channels": 16}, {"lower_bound": -5.0}),
)
_MODE = Mode(
    ours=call.gdn_gates,
    eager=eager_gates,
    draw=_draw,
    recorded=[
        Recorded(case | {"dtype": dtype}, options) for dtype in DTYPES for case, options in _KINDS
    ],
    benchmarks=[Benchmark("gates, T8192, 32 heads", {"tokens": 8192, "heads": 32})],
)
GATES = Spec("gdn_gates", oracle.gdn_gates, cases.gdn_gates, (call.MAKE_GATES,), {"gates": _MODE})
