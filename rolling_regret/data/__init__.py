"""From files, frames and generators to batches of rows, and the schema that describes them."""
