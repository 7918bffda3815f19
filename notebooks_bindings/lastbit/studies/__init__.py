"""Error-analysis studies: the sections of `lastbit report`, to be called on their own.

None needs a GPU or torch. Each returns a `Study`, which a notebook shows as a finding, plots and
tables. Where a study takes them:

    case: Your own inputs: a dict of keywords as `lastbit.cases` makes them, or a loaded case file.
    cases: Several such cases, or the paths of case files, which are opened one at a time.
    kernel: Your own function, called as `lastbit.check` calls it, and drawn beside the others.
    seed: That of the generated inputs.
    progress: As in `lastbit.oracle`.
"""

from lastbit._base.public import publish

from ._angles import rope_angles
from ._gaps import gdn_gaps
from ._gradients import gdn_gradients
from ._headline import headline
from ._inverse import inverse
from ._inverse_cases import inverse_cases
from ._layer import layer_cases, layer_ops
from ._length import gdn_length
from ._map import gdn_map
from ._rounding import rope_rounding
from ._rule_cases import gdn_cases
from ._stages import gdn_stages
from ._study import Study
from ._sweeps import gdn_channel_gates, gdn_fla
from ._what_if import what_if

__all__ = [
    "Study",
    "gdn_cases",
    "gdn_channel_gates",
    "gdn_fla",
    "gdn_gaps",
    "gdn_gradients",
    "gdn_length",
    "gdn_map",
    "gdn_stages",
    "headline",
    "inverse",
    "inverse_cases",
    "layer_cases",
    "layer_ops",
    "rope_angles",
    "rope_rounding",
    "what_if",
]
publish(__name__)
