"""From a row's cells to a learner's features. Each serves a batch and a single row alike."""
