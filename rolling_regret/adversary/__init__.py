"""The search for the stream on which an optimizer does worst."""
