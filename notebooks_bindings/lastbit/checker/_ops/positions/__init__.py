"""RoPE from positions and a config."""
