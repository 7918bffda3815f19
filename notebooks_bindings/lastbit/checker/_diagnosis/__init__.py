"""Why results are wrong: what triggers a failure, and what the kernel computes instead."""
