"""The compiled loop: score a sample, then learn from it."""
