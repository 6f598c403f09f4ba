"""Finds the stream on which an optimizer does worst, and certifies its regret there."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret import domains
from rolling_regret._core import errors, pytrees
from rolling_regret.adversary import game as game_lib
from rolling_regret.adversary import search
from rolling_regret.models import linear
from rolling_regret.optimizers import base as optimizers
from rolling_regret.optimizers import wrappers
from rolling_regret.regret import tracker
from rolling_regret.scan import learner, pure

_UNIT_BOX = domains.Box(1.0)
_DEFAULT_WINDOWS = 3
# A replay may round otherwise than the search, and a rule with a jump may then go another way.
_NUM_REPLAYS = 8
_RTOL = 1e-4
_SCALE_LIMIT = 1e12  # Squares of gradients and losses must fit in float32.


@dataclasses.dataclass(frozen=True, eq=False)
class WorstCase:
    """The worst stream that was found. `run(optimizer, model, data)` replays it.

    Attributes:
        regret: A regret that is attained, and so a lower bound on the optimizer's worst case.
        start: The first sample, from 0, of the window that has it.
        model: The `Linear` model.
        data: `(features, labels)`. For the linear loss the features are the gradients.
        optimizer: The optimizer that was given, with the projection after each step.
    """

    regret: float
    start: int
    model: linear.Linear
    data: tuple[np.ndarray, np.ndarray] = dataclasses.field(repr=False)
    optimizer: optax.GradientTransformation = dataclasses.field(repr=False)


def worst_case(
    optimizer: optax.GradientTransformation,
    window: int,
    length: int | None = None,
    num_weights: int = 1,
    domain: domains.Domain = _UNIT_BOX,
    gradient_bound: float = 1.0,
    loss: str = "linear",
    seed: int = 0,
) -> WorstCase:
    """Searches for the stream on which an optimizer has the largest regret in some window.

    The search ascends the regret through the scan from many starts, and also edits streams at
    random, which needs no derivative. Its best streams are replayed by `run` and certified by
    `window_regret`. The result is a lower bound: a worse stream may exist.

    Args:
        optimizer: Any optax transformation. Its steps are followed by the Euclidean projection on
            the domain, unless it is one of ours and has that domain already.
        window: The number of samples in a window.
        length: The number of samples in the stream. By default, three windows.
        num_weights: The number of weights. They start at the domain's nearest point to zero.
        domain: The set of the weights and of the comparator.
        gradient_bound: No entry of any sample's gradient is larger in size, at any point of the
            domain. It is the G of `theory.Setting`, and not a Euclidean norm.
        loss: "linear" or "squared".
        seed: Seeds the search.

    Raises:
        InputError: If an argument cannot be used, or the weights stay finite on no stream.

    >>> found = rr.worst_case(optax.sgd(0.5), window=16)
    >>> round(found.regret, 2), rr.theory.ogd_bound(rr.theory.Setting(16, 1, 2.0, 1.0), 0.5)
    (8.0, 8.0)
    >>> losses = rr.run(found.optimizer, found.model, found.data).losses
    >>> regret = rr.window_regret(losses, found.model, found.data, 16, domain=rr.Box(1.0))
    >>> round(regret.worst.lower, 2)
    8.0
    """
    optimizers.check_optimizer(optimizer)
    errors.check_count("window", window)
    if length is None:
        length = _DEFAULT_WINDOWS * window
    errors.check_count("length, which must hold a window,", length, least=window)
    errors.check_count("num_weights", num_weights)
    if not isinstance(domain, domains.Domain):
        raise errors.InputError(
            f"domain must be a set such as Box(1.0), not {domain!r}: without one, regret has no "
            "worst case."
        )
    if pytrees.is_traced((optimizers.get_recipe(optimizer), domain, gradient_bound)):
        raise errors.InputError("worst_case runs on the host, so not under jit, vmap or grad.")
    _check_scale("The domain's radius", domain.radius)
    _check_scale("gradient_bound", gradient_bound)
    errors.check_choice("loss", loss, game_lib.FAMILIES)
    errors.check_count("seed", seed, least=0)

    projected = _project(optimizer, domain)
    model = linear.Linear(loss, num_weights)
    game = game_lib.Game(
        recipe=optimizers.get_recipe(projected),
        model=model,
        state=pure.init_state(projected, model),
        domain=domain,
        gradient_bound=_round_down(float(gradient_bound)),
        window=int(window),
        length=int(length),
    )
    population = search.search(game, np.random.default_rng(seed))
    replays = [_replay(projected, game, x) for x in population.controls[:_NUM_REPLAYS]]
    certified = [found for found in replays if found is not None]
    if not certified:
        raise errors.InputError(
            "This optimizer's weights became NaN on every stream that was tried, so it has no "
            "regret to report. Check its settings with run."
        )
    return max(certified, key=lambda found: found.regret)


def _check_scale(name: str, value: object) -> None:
    """Requires one number, of a size that the search's arithmetic can hold."""
    number = np.asarray(value).item() if getattr(value, "shape", None) == () else value
    if not isinstance(number, int | float) or not 1 / _SCALE_LIMIT <= number <= _SCALE_LIMIT:
        raise errors.InputError(
            f"{name} must be a number from {1 / _SCALE_LIMIT:g} to {_SCALE_LIMIT:g}, not {value!r}."
        )


def _project(
    optimizer: optax.GradientTransformation, domain: domains.Domain
) -> optax.GradientTransformation:
    """Makes the optimizer keep its weights in the domain, and start there."""
    if getattr(optimizer, "domain", None) == domain:
        return optimizer
    factory = wrappers.Projected(optimizers.Recipe.build)
    return optimizers.from_recipe(factory, domain, optimizers.get_recipe(optimizer))


def _round_down(value: float) -> float:
    """Returns the largest of JAX's floats that is at most `value`."""
    rounded = np.array(value, jnp.result_type(float))
    if float(rounded) > value:
        rounded = np.nextafter(rounded, np.zeros_like(rounded))
    return float(rounded)


def _replay(
    optimizer: optax.GradientTransformation, game: game_lib.Game, controls: np.ndarray
) -> WorstCase | None:
    """Runs a stream as a user would, and certifies it. Returns None if a loss is not finite."""
    features, labels = game.family.make_data(game, jnp.asarray(controls))
    data = np.array(features), np.array(labels)
    losses = learner.run(optimizer, game.model, data).losses
    if not np.isfinite(losses).all():
        return None
    regret = tracker.window_regret(
        losses, game.model, data, game.window, domain=game.domain, rtol=_RTOL
    )
    return WorstCase(regret.worst.lower, regret.worst.start, game.model, data, optimizer)
