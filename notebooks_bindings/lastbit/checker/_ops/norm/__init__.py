"""The RMS norms: the gated one, and the one before RoPE."""
