"""Whether a deployed model has gone wrong, where, and since when."""
