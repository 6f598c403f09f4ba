"""The paper's experiments, and our own studies. README.md lists the programs."""
