"""The parts that every file format shares: paths, cells, times, column roles and the parser."""
