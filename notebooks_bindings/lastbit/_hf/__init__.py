"""lastbit inside HF's models."""
