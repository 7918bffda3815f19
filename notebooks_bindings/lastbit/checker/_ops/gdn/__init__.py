"""The gated delta rule, as the checker sees it."""
