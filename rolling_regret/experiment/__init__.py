"""From a config to groups of runs, and from those to a workdir."""
