"""Models: the loss of one sample, and its gradient."""
