"""Regret over every window of a stream, for the losses of any learner."""
