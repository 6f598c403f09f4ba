"""Timings, and comparisons with other tools. README.md lists the programs."""
