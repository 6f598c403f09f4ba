"""Programs that reproduce the paper and measure the project. Run them with `python -m`."""
