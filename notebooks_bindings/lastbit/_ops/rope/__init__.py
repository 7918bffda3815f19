"""Applying RoPE."""
