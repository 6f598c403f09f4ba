"""The `Pipeline` from raw rows to predictions, and `Live`, which goes on learning with it."""
