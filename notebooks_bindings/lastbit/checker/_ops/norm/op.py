"""The two norms, as the checker sees them."""

from .gated import GatedRmsNorm
from .with_rope import NormRope

__all__ = ["GatedRmsNorm", "NormRope"]
