"""Sound kernels, and imitations of faulty ones, in plain torch: none uses lastbit's arithmetic."""

from . import gdn, inverse, layer, rope, tables

MODULES = (rope, tables, gdn, inverse, layer)
SOUND = [specimen for module in MODULES for specimen in module.SOUND]
FAULTY = [specimen for module in MODULES for specimen in module.FAULTY]
