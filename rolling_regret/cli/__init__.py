"""The `rolling-regret` command."""
