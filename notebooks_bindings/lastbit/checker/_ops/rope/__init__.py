"""RoPE, as the checker sees it."""
