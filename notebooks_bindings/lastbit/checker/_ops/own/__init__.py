"""An op that a user defines, by a reference function in torch and a generator."""
