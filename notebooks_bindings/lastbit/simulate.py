"""What-if studies: the CPU twins with other precisions and methods, and their stages.

A precision is "float32", "tf32", "float16" or "bfloat16". An inverse method is "solve" (the
profile's own), "substitution", "doubling", "squaring" or "newton_schulz". Results carry no autograd
graph, and come back on the device that the inputs were on.
"""

from ._ops.gdn.simulate import gated_delta_rule, gated_delta_rule_stages
from ._ops.inverse.simulate import tri_inverse

__all__ = ["gated_delta_rule", "gated_delta_rule_stages", "tri_inverse"]
