"""What every layer uses: errors, shapes, pytrees, chunks, XLA and the machine."""
