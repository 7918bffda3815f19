"""The triangular inverse, as the checker sees it."""
