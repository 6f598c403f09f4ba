"""The table, the figures and the page, all drawn from a workdir's stored results."""
