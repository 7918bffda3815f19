"""RoPE's tables, as the checker sees them."""
