"""The public ways to get regret: chunk by chunk, for a whole stream, or against given weights."""

import copy
import dataclasses
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify
from numpy.typing import ArrayLike

from rolling_regret import domains
from rolling_regret._core import chunks, errors, migrate, pytrees, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.models import custom
from rolling_regret.regret import results as results_lib
from rolling_regret.regret import streaming, windows

_FIRST_SHARED_LIMIT = 1024  # All windows up to this length share one compilation.
_SHARED_RANGE = 16  # So do those within each further factor of this.


class RegretTracker:
    """Certifies regret chunk by chunk. It takes the arguments of `window_regret`.

    Its memory is set by the window and the width of the data. Windows are settled in segments of
    `max(window, 4096)` starts, and how the stream is cut into chunks does not affect the result.

    >>> model = rr.Linear("squared", num_features=1)
    >>> learner, tracker = rr.Learner(rr.ogd(0.5), model), rr.RegretTracker(model, window=2)
    >>> for label in (4.0, 4.0, 0.0):
    ...     chunk = np.ones((1, 1)), np.array([label])
    ...     settled = tracker.update(learner.update(chunk).losses, chunk)
    >>> worst = tracker.result().worst
    >>> round(worst.upper, 6), worst.start
    (10.0, 0)
    """

    def __init__(
        self,
        model: models.Model,
        window: int,
        *,
        domain: domains.Domain | None = None,
        burn_in: int = 0,
        rtol: float = 0.01,
        radius: float = 100.0,
        max_solves: int | None = None,
        every_window: bool = False,
        curve: bool = False,
    ) -> None:
        self._options = streaming.Options(
            model, window, domain, burn_in, rtol, radius, max_solves, every_window, curve
        )
        self._state = streaming.TrackerState()
        self.domain = self._options.comparator.stated

    def update(self, losses: ArrayLike, chunk: chunks.Chunk) -> results_lib.Windows:
        """Takes the next samples and their losses, and returns the windows that are now settled.

        If it fails or is interrupted, the tracker is as it was.

        Args:
            losses: The learner's loss on each sample of the chunk: `(n,)`, or `(runs, n)`.
            chunk: `(features, labels)` or `(features, labels, weights)`.
        """
        self._state, settled = streaming.update(self._options, self._state, losses, chunk)
        return settled

    def result(self, *, quick: bool = False) -> results_lib.Regret:
        """Returns the verdict so far, with the windows that `update` has not returned yet.

        It changes nothing, so the stream can go on. A `quick` look spends few solves on those
        windows, so its bounds may be wider.
        """
        return streaming.result(self._options, self._state, quick=quick)

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the tracker's state as named arrays, for a checkpoint."""
        arrays = copy.deepcopy(serialise.to_arrays(self._state))
        return arrays | {"problem": np.frombuffer(self._problem, np.uint8)}

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        """Continues from the `to_arrays` of a tracker that had the same arguments."""
        arrays = migrate.upgrade_tracker(copy.deepcopy(arrays), self._problem)
        state = serialise.from_arrays(arrays, streaming.TrackerState())
        stored_problem = arrays["problem"].tobytes()
        if stored_problem != self._problem:
            raise self._mismatch_error(stored_problem.decode(errors="replace"))
        if not state.buffer.suits(self._options.window):
            raise self._mismatch_error("another window")
        self._state = state

    def _mismatch_error(self, other: str) -> errors.InputError:
        return errors.InputError(
            f"This state is that of a tracker for {other}, not for {self._problem.decode()}."
        )

    @property
    def _problem(self) -> bytes:
        """The arguments on which the meaning of a state depends, as they are stored."""
        options = self._options
        model = options.comparator.model
        domain = options.comparator.domain
        within = "all weights"
        if domain:
            within = domain.describe()
        scope = f"window {options.window}, burn_in {options.burn_in}"
        return f"{scope}, {model.loss_name} on {model.shape}, {within}".encode()


def window_regret(
    losses: ArrayLike,
    model: models.Model,
    data: chunks.Data,
    window: int = 1000,
    *,
    domain: domains.Domain | None = None,
    burn_in: int = 0,
    rtol: float = 0.01,
    radius: float = 100.0,
    max_solves: int | None = None,
    every_window: bool = False,
    curve: bool = False,
) -> results_lib.Regret:
    """Certifies every window's regret: its loss, less the least that fixed weights get.

    The squared loss over all weights is exact. Otherwise every window has valid bounds, and the
    worst window's are within `rtol`. If they are not, there is a warning that says what to change.

    Args:
        losses: Any learner's loss on each sample, penalty included: `(n,)`, or `(runs, n)` for
            several runs, which share the work. With `window=n` the result is the standard regret.
        model: The `Linear` model or probabilistic `Network` whose loss this is.
        data: `(features, labels)` or `(features, labels, weights)`, or an iterable of such chunks.
        window: The number of samples in a window.
        domain: The set that the comparator ranges over. Without one, it is all weights if there is
            a penalty or the loss is squared (up to 256 features), and else the ball of `radius`.
        burn_in: Windows that start earlier are not candidates for the worst.
        rtol: Stop once `upper - lower <= rtol * max(|lower|, window loss / 100)`.
        radius: The ball's radius, where neither a domain nor a penalty bounds the comparator.
        max_solves: The most solves per segment of `max(window, 4096)` starts. By default 4096, and
            four more per start with `every_window`.
        every_window: Bring all windows to `rtol`. That is quick for up to 256 weights.
        curve: Also spend a bounded number of solves along the stream, for a band fit to plot.

    >>> data = np.ones((4, 1)), np.array([4.0, 4.0, 0.0, 0.0])
    >>> regret = rr.window_regret([8.0, 2.0, 1.5, 0.0], rr.Linear("squared", 1), data, window=2)
    >>> regret.upper.round(6).tolist(), regret.worst.start
    ([10.0, -0.5, 1.5], 0)
    """
    options = streaming.Options(
        model, window, domain, burn_in, rtol, radius, max_solves, every_window, curve
    )
    (regret,) = _certify_in_one_pass([options], losses, model, data)
    return regret


def adaptive_regret(
    losses: ArrayLike,
    model: models.Model,
    data: chunks.Data,
    windows: Iterable[int] = (10, 100, 1000),
    **options: Any,
) -> dict[int, results_lib.Regret]:
    """Computes `window_regret` for several window lengths, from one pass over the data.

    A length is not compiled in. All up to 1,024 share one compilation, as do those within each
    further factor of 16. The paper's claim is that regret grows as the root of the length.

    Args:
        losses: As for `window_regret`, and so are `model`, `data` and the keyword `options`.
        windows: The lengths.

    Returns:
        Each length's `Regret`, in the order given.

    >>> data = np.ones((4, 1)), np.array([4.0, 4.0, 0.0, 0.0])
    >>> found = rr.adaptive_regret([8.0, 2.0, 1.5, 0.0], rr.Linear("squared", 1), data, (1, 2, 4))
    >>> {window: round(regret.worst.upper, 6) for window, regret in found.items()}
    {1: 8.0, 2: 10.0, 4: 3.5}
    """
    lengths = []
    if isinstance(windows, Iterable):
        lengths = list(dict.fromkeys(windows))
    if not lengths:
        raise errors.InputError(f"windows must be some lengths, like (10, 100), not {windows!r}.")
    # All the lengths are checked before any is compared with the others.
    unpadded = [streaming.Options(model, window, **options) for window in lengths]
    per_length = [
        dataclasses.replace(each, padded_window=_shared_length(each.window, lengths))
        for each in unpadded
    ]
    regrets = _certify_in_one_pass(per_length, losses, model, data)
    return dict(zip(map(int, lengths), regrets, strict=True))


def _shared_length(window: int, lengths: list[int]) -> int:
    """Returns more than the longest of the lengths that share this window's compilation."""
    limit = _FIRST_SHARED_LIMIT
    while limit < window:
        limit *= _SHARED_RANGE
    longest = max(length for length in lengths if length <= limit)
    return chunks.next_power_of_two(longest) + 1


def _certify_in_one_pass(
    per_length: list[streaming.Options], losses: ArrayLike, model: models.Model, data: chunks.Data
) -> list[results_lib.Regret]:
    """Reads the data once, and returns all of its windows under each of the options."""
    states = [streaming.TrackerState() for _ in per_length]
    settled: list[list[results_lib.Windows]] = [[] for _ in per_length]
    for chunk_losses, chunk in pair_with_losses(losses, data, model):
        for index, options in enumerate(per_length):
            states[index], part = streaming.update(options, states[index], chunk_losses, chunk)
            settled[index].append(part)
    regrets = []
    for options, state, parts in zip(per_length, states, settled, strict=True):
        last = streaming.result(options, state)
        if last.message:
            warnings.warn(last.message, RuntimeWarning, stacklevel=3)
        all_windows = results_lib.concatenate([*parts, last])
        regrets.append(dataclasses.replace(last, **vars(all_windows)))
    return regrets


def pair_with_losses(
    losses: ArrayLike, data: chunks.Data, model: models.Model
) -> Iterator[tuple[np.ndarray, chunks.Chunk]]:
    """Yields `(losses, chunk)` for each chunk of the data, which the model has checked."""
    losses = streaming.check_losses(losses)
    total = losses.shape[-1]
    seen = 0
    for chunk in map(model.checked, chunks.iterate(data)):
        first = seen
        seen += pytrees.length(chunk)
        if seen > total:
            break
        yield losses[..., first:seen], chunk
    if seen != total:
        samples = f"at least {seen:,}" if seen > total else f"{seen:,}"
        raise errors.InputError(
            f"There are {total:,} losses but {samples} samples. Pass "
            "the same data as to the learner; a generator that it used up must be made again."
        )


def comparator_regret(
    losses: np.ndarray,
    model: models.Model | custom.LossFunction,
    data: chunks.Data,
    comparator: PyTree | Callable[[jax.Array], PyTree],
    window: int = 1000,
    *,
    burn_in: int = 0,
) -> results_lib.Regret:
    """Computes every window's loss, less the comparator's. The lower and upper bounds are equal.

    A model's loss is evaluated in float64, and a loss function in the precision that `run` uses.

    Args:
        losses: A learner's loss on each sample: `(n,)`, or `(runs, n)`.
        model: A model, or a function `loss(params, features, label)`.
        data: `(features, labels)`, or an iterable of such chunks.
        comparator: Fixed weights, or a function from the sample's index to that moment's weights.
            The index is traced, so index a JAX array with it: `lambda t: path[t]`. A module that
            is a pytree, as Equinox's are, counts as weights.
        window: The number of samples in a window.
        burn_in: Windows that start earlier are not candidates for the worst.

    >>> model, data = rr.Linear("squared", 1), (np.ones((3, 1)), np.array([0.0, 1.0, 2.0]))
    >>> truth = lambda t: jnp.full((1, 1), 1.0 * t)
    >>> rr.comparator_regret([1.0, 2.0, 3.0], model, data, truth, window=2).upper.tolist()
    [3.0, 5.0]
    """
    errors.check_count("window", window)
    errors.check_count("burn_in", burn_in, least=0)
    losses = streaming.check_losses(losses)
    model = custom.as_model(model)
    count = losses.shape[-1]
    windows.check_candidates(count, window, burn_in)
    if models.is_path(comparator):
        _check_path_length(comparator, count)

    excess = []
    seen = 0
    for chunk_losses, chunk in pair_with_losses(losses, data, model):
        excess.append(chunk_losses - model.losses_of(comparator, chunk, seen))
        seen += chunk_losses.shape[-1]

    def sum_windows(values: np.ndarray) -> np.ndarray:
        """Sums every window along the last axis, in float64."""
        capacity = chunks.next_power_of_two(count)
        return np.array(windows.device_window_sums(values.T, window, capacity).T)

    loss = sum_windows(losses)
    regret = sum_windows(np.hstack(excess))
    by_run = results_lib.Windows(0, *np.atleast_2d(loss, regret, regret))
    worst = results_lib.WorstSoFar.empty(len(by_run.loss)).update(by_run, np.zeros(1), burn_in)
    verdict = worst.verdict(rtol=0, single=losses.ndim == 1)
    return results_lib.Regret(0, loss, regret, regret, verdict, domain=None, solves=0, message=None)


def _check_path_length(path: Callable[[jax.Array], PyTree], count: int) -> None:
    """Refuses a path that ends early, where JAX would silently clamp the index."""
    error, _ = checkify.checkify(path, checkify.index_checks)(jnp.asarray(count - 1))
    if error.get():
        raise errors.InputError(f"The comparator's path is too short for {count:,} samples.")
