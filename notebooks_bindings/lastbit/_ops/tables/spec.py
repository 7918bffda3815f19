"""The spec of RoPE's tables. A case is a config and positions, so there is nothing to generate."""

from lastbit._ops.spec import Spec

from . import call, oracle

TABLES = Spec("rope_tables", oracle.rope_tables, operators=(call.MAKE_TABLES,))
