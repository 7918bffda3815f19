"""RoPE's cos and sin tables."""
