"""The typed config, and the files and flags that it is made from. None of it needs JAX."""
