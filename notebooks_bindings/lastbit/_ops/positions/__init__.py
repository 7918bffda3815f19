"""RoPE from positions."""
