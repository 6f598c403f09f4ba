"""Streams of chunks, from files and from seeded generators."""

from rolling_regret.streams.base import Stream
from rolling_regret.streams.files import read
from rolling_regret.streams.generators import generate

__all__ = ["Stream", "generate", "read"]
