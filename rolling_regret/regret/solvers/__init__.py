"""Methods that bound the least loss of fixed weights on a range of samples."""
