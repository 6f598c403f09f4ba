"""A workdir's files: how they are written, and how they are read back."""
