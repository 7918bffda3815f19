"""The triangular inverse."""
