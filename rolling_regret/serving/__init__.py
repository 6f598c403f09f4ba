"""A finished run's learner, at work on raw rows."""
