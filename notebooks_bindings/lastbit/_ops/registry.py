"""The list of ops."""

from .conv.spec import CONV
from .gates.spec import GATES
from .gdn.backward_spec import GDN_BACKWARD
from .gdn.spec import GDN
from .inverse.spec import INVERSE
from .norm.spec import GATED_NORM, NORM_ROPE
from .positions.spec import POSITIONS
from .rope.spec import ROPE
from .step.spec import STEP
from .tables.spec import TABLES

SPECS = {
    spec.name: spec
    for spec in (
        ROPE,
        TABLES,
        GDN,
        GDN_BACKWARD,
        INVERSE,
        CONV,
        GATES,
        GATED_NORM,
        NORM_ROPE,
        POSITIONS,
        STEP,
    )
}
SPEC_OF_MODE = {name: spec for spec in SPECS.values() for name in spec.modes}
MODES = {name: spec.modes[name] for name, spec in SPEC_OF_MODE.items()}
