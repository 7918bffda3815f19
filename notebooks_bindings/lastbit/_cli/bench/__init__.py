"""`lastbit bench`: lastbit beside eager, its peers and a plain copy, in one run."""
