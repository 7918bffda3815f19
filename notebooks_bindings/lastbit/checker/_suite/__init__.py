"""The cases: the factors in which they differ, and which combinations are run."""
