"""What the ways of scanning have in common."""

import abc
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rolling_regret import chunks
from rolling_regret.models import base as models
from rolling_regret.optimizers import base as optimizers
from rolling_regret.pytrees import PyTree
from rolling_regret.scan import step
from rolling_regret.scan.state import RunState


class Loop(NamedTuple):
    """How to loop on the hardware at hand: a `lax.scan`, and whether control flow is cheap."""

    scan: Callable[..., PyTree]
    branches: bool


class Engine(abc.ABC):
    """A way to take the same steps, with its own layout of the state (the carry) and the data.

    `blocks` runs on the host. The rest are pure functions of one run, which a sweep may vmap.

    Attributes:
        period: The state must be caught up and packed anew at every multiple of this position.
    """

    period: ClassVar[int | None] = None

    @abc.abstractmethod
    def pack(self, recipe: optimizers.Recipe, state: RunState) -> PyTree:
        """The carry of a state, whose pending steps, if any, are `recipe`'s."""

    @abc.abstractmethod
    def unpack(self, carry: PyTree) -> RunState:
        """The state, without a position or a recipe. It shares no memory with the carry."""

    @abc.abstractmethod
    def blocks(
        self, chunk: chunks.Chunk, learn: np.ndarray, position: int
    ) -> Iterator[tuple[PyTree, Any]]:
        """The chunk in blocks of one shape, each with the index of its samples' outputs."""

    @abc.abstractmethod
    def scan(
        self,
        recipe: optimizers.Recipe,
        model: models.Model,
        carry: PyTree,
        block: PyTree,
        loop: Loop,
    ) -> tuple[PyTree, step.Outputs]:
        """Runs one block."""
