from typing import Any, NamedTuple, TypeAlias

from ._base.arrays import Array
from ._ops.conv.call import ConvInputs
from ._ops.evaluation import Settings
from ._ops.gdn.call import GdnInputs, GdnOptions
from ._ops.gdn.simulate import Precisions
from ._ops.rope.operators import Recipe, RopeInputs
from ._ops.tables.config import RopeConfig
from ._ops.tables.oracle import AngleInputs

# An oracle's results, and their error estimates.
_Results: TypeAlias = tuple[tuple[Array, ...], tuple[Array, ...]]

class Profile(NamedTuple):
    name: str
    follows: str
    on_gpu: bool

version: str
built_with_cuda: bool
# The names of each enum's values, and each profile by its name, the default first.
choices: dict[str, tuple[str, ...]]
profiles: dict[str, Profile]

def cpu_instruction_set() -> str: ...
def fill_random(out: Array, seed: int, kind: str, scale: float, shift: float, /) -> None: ...
def compare(actual: Array, expected: Array, /) -> dict[str, Any]: ...
def tile_norms(got: Array, wanted: Array | None, roundoff: float, stretch: int, /) -> Array: ...
def rope(inputs: RopeInputs, recipe: Recipe, inplace: bool, /) -> tuple[Array, Array]: ...
def rope_into(
    inputs: RopeInputs, recipe: Recipe, backward: bool, results: tuple[Array, Array], /
) -> None: ...
def rope_backward(
    grads: RopeInputs, recipe: Recipe, dtypes: tuple[str | None, str | None], /
) -> tuple[Array, Array]: ...
def rope_tables(
    config: RopeConfig, positions: Array, inv_freq: Array, dtype: str, /
) -> tuple[Array, Array]: ...
def rope_frequencies(config: RopeConfig, /) -> tuple[Array, float]: ...
def chunk_gated_delta_rule(
    inputs: GdnInputs, options: GdnOptions, output_final_state: bool, inplace_state: bool, /
) -> tuple[Array, Array, str]: ...

recurrent_gated_delta_rule = chunk_gated_delta_rule
gated_delta_rule = chunk_gated_delta_rule

def gdn_parity_gap(rule: str, inputs: GdnInputs, options: GdnOptions, /) -> str: ...
def tri_inverse(l: Array, method: str, dtype: str | None, /) -> tuple[Array, str]: ...
def causal_conv1d(inputs: ConvInputs, /) -> tuple[Array, str]: ...
def oracle_rope(
    inputs: RopeInputs, recipe: Recipe, backward: bool, settings: Settings, /
) -> _Results: ...
def oracle_rope_tables(
    config: RopeConfig, positions: Array, inv_freq: Array, settings: Settings, /
) -> _Results: ...
def oracle_rope_frequencies(config: RopeConfig, settings: Settings, /) -> _Results: ...
def oracle_rope_exact_angles(
    config: RopeConfig, inputs: AngleInputs, recipe: Recipe, settings: Settings, /
) -> _Results: ...
def oracle_gated_delta_rule(
    inputs: GdnInputs, options: GdnOptions, output_final_state: bool, settings: Settings, /
) -> _Results: ...
def oracle_gated_delta_rule_backward(
    inputs: GdnInputs,
    options: GdnOptions,
    grad_out: Array,
    grad_state: Array,
    settings: Settings,
    /,
) -> _Results: ...
def oracle_gated_delta_rule_stages(
    inputs: GdnInputs, options: GdnOptions, /
) -> dict[str, Array]: ...
def oracle_tri_inverse(l: Array, settings: Settings, /) -> _Results: ...
def oracle_tri_solve(l: Array, b: Array, settings: Settings, /) -> _Results: ...
def oracle_condition_number(l: Array, settings: Settings, /) -> _Results: ...
def oracle_causal_conv1d(inputs: ConvInputs, settings: Settings, /) -> _Results: ...
def simulate_gated_delta_rule(
    rule: str,
    inputs: GdnInputs,
    options: GdnOptions,
    formats: Precisions,
    dtype: str | None,
    stages: bool,
    /,
) -> tuple[Array, Array, dict[str, Array]]: ...
def simulate_tri_inverse(l: Array, method: str, precision: str, /) -> Array: ...
