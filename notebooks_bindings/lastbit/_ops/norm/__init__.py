"""The RMS norms: the gated one, and that of q and k with RoPE."""
