"""Streams of chunks, from files and from seeded generators."""

from rolling_regret.streams.base import Stream
from rolling_regret.streams.generators import generate
from rolling_regret.streams.reading import read

__all__ = ["Stream", "generate", "read"]
