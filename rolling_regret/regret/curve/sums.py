"""Sums over a batch of boxes, on the device: over each one's core, and outwards from its ends.

Rows are read a tile at a time, so neither a core's length nor a box's width is compiled in. Every
sum runs outwards from the core, and nothing is subtracted.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from rolling_regret import domains
from rolling_regret._core import hardware, numerics
from rolling_regret.domains import quadratic
from rolling_regret.losses import base
from rolling_regret.regret.solvers import certificates, design, parabolas
from rolling_regret.regret.solvers.arrays import Array, Index
from rolling_regret.regret.solvers.parabolas import Expansion, Parabola, StepNorm
from rolling_regret.regret.solvers.problem import Problem, SegmentData

_Sums = TypeVar("_Sums")

# With columns scaled to one, least squares over all weights takes a direction below this as absent.
RANK_TOLERANCE = 1e-11
_EPS = 2.0**-52


class Cores(NamedTuple):
    """Each core is so many `samples`, from the sample `first`."""

    first: Any  # On the host or on the device.
    samples: Any


class Terms(NamedTuple):
    """What samples add to a window's problem at an anchor.

    Attributes:
        loss: The value of their tangents there, and `gradient` the tangents' flat slope.
        sizes: What those two are rounded relative to.
        attained: Their loss is at most this.
    """

    loss: jax.Array
    gradient: jax.Array
    sizes: jax.Array
    attained: jax.Array


class CoreFit(NamedTuple):
    """A core's problem near its anchor.

    Attributes:
        anchor: Feasible weights.
        terms: The core's sums, of which only `attained` has the penalty.
        parabola: Its Hessian at the anchor, or one below its loss.
        proposal: Where Newton's method goes next, and `gain` what that promises.
        non_convex: Whether the loss turned out not to be convex.
    """

    anchor: jax.Array
    terms: Terms
    parabola: Parabola
    proposal: jax.Array
    gain: jax.Array
    non_convex: jax.Array


class Halves(NamedTuple):
    """Per side of a core, and per number of further samples on that side.

    A window's optimum is at least the sum of its two sides' `lower`, and at most that of `upper`.

    Attributes:
        lower: The least of half the core's objective and all of those samples' is at least this.
        upper: It is at most this, at the anchor.
        step: The length of the step from the anchor that gave `lower`.
    """

    lower: Array
    upper: Array
    step: Array


@hardware.certifying_jit("tile")
def fit_cores(segment: SegmentData, cores: Cores, anchors: jax.Array, tile: int) -> CoreFit:
    """Sums each core at its anchor, and proposes a better anchor."""
    whole, _ = segment.cut(0, tile)
    anchors = jax.vmap(certificates.feasible_weights, (None, 0))(whole, anchors)

    def sum_tile(problem: Problem, sizes: jax.Array, anchor: jax.Array) -> tuple[Terms, jax.Array]:
        rows = design.as_dense(problem.rows)
        scores = rows.scores(anchor)
        terms = Terms(
            loss=problem.total_loss(scores),
            gradient=rows.correlate(_weigh_slopes(problem, scores)).ravel(),
            sizes=base.total(problem.weigh(parabolas.measure_terms(problem, scores, sizes))),
            attained=base.total(certificates.sample_losses(problem, anchor, sizes)),
        )
        return terms, rows.hessian(problem.weigh(problem.loss.curvature(scores, problem.labels)))

    terms, hessians = _sum_cores(segment, cores, tile, sum_tile, anchors)
    l2 = segment.model.l2 * cores.samples
    attained = terms.attained + jax.vmap(certificates.penalty)(l2, anchors, cores.samples)
    attained += _EPS * cores.samples * terms.sizes[:, 0]

    flat = anchors.reshape(len(anchors), -1)
    slopes = terms.gradient + l2[:, None] * flat
    if _is_linear(segment):
        respond = functools.partial(domains.best_response, segment.domain)
        proposals = jax.vmap(respond)(terms.gradient.reshape(anchors.shape), l2)
    else:
        proposals = _minimise(segment, hessians, l2, terms.gradient[:, None], flat)
    moves = proposals.reshape(flat.shape) - flat
    metrics = jax.vmap(functools.partial(parabolas.choose_metric, shape=segment.shape))(
        hessians, l2
    )
    first_rows, _ = _take_rows(segment, cores.first[0] + jnp.arange(tile), jnp.ones(tile, bool))
    return CoreFit(
        anchor=anchors,
        terms=terms._replace(attained=attained),
        parabola=Parabola(hessians, metrics, jnp.full(len(l2), jnp.inf)),
        proposal=proposals.reshape(anchors.shape),
        gain=-jnp.sum(slopes * moves, axis=1),
        non_convex=jnp.full(len(l2), certificates.violates_convexity(first_rows, anchors[0])),
    )


@hardware.certifying_jit("tile")
def flatten_parabolas(
    segment: SegmentData, cores: Cores, anchors: jax.Array, parabola: Parabola, tile: int
) -> Parabola:
    """Gives each core the parabola that lies below its loss, for steps within the radius."""
    radii = jax.vmap(parabolas.widen_radius)(parabola.metric, anchors, parabola.radius)

    def sum_tile(
        problem: Problem, sizes: jax.Array, anchor: jax.Array, metric: StepNorm, radius: jax.Array
    ) -> jax.Array:
        rows = design.as_dense(problem.rows)
        moves = radius * jnp.sqrt(_find_leverages(rows, metric))
        least, _ = parabolas.bound_curvatures(problem, anchor, rows.scores(anchor), moves, sizes)
        return rows.hessian(least)

    hessians = _sum_cores(segment, cores, tile, sum_tile, anchors, parabola.metric, radii)
    return Parabola(hessians, parabola.metric, radii)


@hardware.certifying_jit("tile")
def bound_halves(
    segment: SegmentData, cores: Cores, fit: CoreFit, before: Terms, first: Index, tile: int
) -> tuple[Terms, Halves]:
    """Bounds the halves that have `first` further samples, and so on for a tile.

    Args:
        segment: The stream.
        cores: The cores.
        fit: Their sums and lower parabolas.
        before: The sums of the further samples in the earlier tiles, `(boxes, sides, ...)`.
        first: The number of samples in those.
        tile: How many halves to bound on each side.

    Returns:
        The sums for the next tile, and the halves.
    """
    numbers = first + jnp.arange(tile)
    left = cores.first[:, None] - numbers[None]
    right = (cores.first + cores.samples - 1)[:, None] + numbers[None]
    list_terms = functools.partial(_list_terms, segment, numbers > 0)
    by_side = jax.vmap(list_terms, (0, None, None))
    terms = jax.vmap(by_side)(jnp.stack([left, right], 1), fit.anchor, fit.parabola.metric)
    totals = jax.tree.map(lambda x, each: x[:, :, None] + jnp.cumsum(each, 2), before, terms)

    # Twice a half is the whole core, and twice the further samples.
    doubled = jax.tree.map(
        lambda core, x: core[:, None] + 2 * x.reshape(len(x), 2 * tile, *x.shape[3:]),
        fit.terms,
        totals,
    )
    count = cores.samples + first + tile
    lower, steps = _bound_doubled(segment, fit, doubled, segment.model.l2 * cores.samples, count)
    upper = doubled.attained + _EPS * (first + tile + 4) * doubled.sizes[..., 0]
    halves = Halves._make(x.reshape(-1, 2, tile) for x in (lower / 2, upper / 2, steps))
    return jax.tree.map(lambda x: x[:, :, -1], totals), halves


def _sum_cores(
    segment: SegmentData, cores: Cores, tile: int, sum_tile: Callable[..., _Sums], *per_core: object
) -> _Sums:
    """Adds up `sum_tile(problem, row_sizes, *per_core)` over the tiles of each core."""

    def sum_tiles(index: Index) -> _Sums:
        """Sums one tile of every core."""
        places = index * tile + jnp.arange(tile)

        def sum_one(core: Cores, *arguments: object) -> _Sums:
            rows = _take_rows(segment, core.first + places, places < core.samples)
            return sum_tile(*rows, *arguments)

        return jax.vmap(sum_one)(cores, *per_core)

    def add(index: jax.Array, total: _Sums) -> _Sums:
        return jax.tree.map(jnp.add, total, sum_tiles(index))

    zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(sum_tiles, 0))
    return jax.lax.fori_loop(0, (cores.samples.max() + tile - 1) // tile, add, zeros)


def _take_rows(
    segment: SegmentData, indices: jax.Array, keep: jax.Array
) -> tuple[Problem, jax.Array]:
    """Returns the problem on these rows, with one sample's penalty, and the rows' sizes."""
    take = functools.partial(jnp.take, indices=indices, mode="clip")
    taken = dataclasses.replace(
        segment,
        rows=design.DenseRows(take(design.as_dense(segment.rows).matrix, axis=0)),
        labels=take(segment.labels, axis=-1),
        sample_weights=jnp.where(keep, take(segment.sample_weights), 0),
        row_sizes=take(segment.row_sizes),
    )
    return taken.cut(0, len(indices))


def _list_terms(
    segment: SegmentData, keep: jax.Array, indices: jax.Array, anchor: jax.Array, metric: StepNorm
) -> Terms:
    """Gives each of these samples' terms, with its share of the penalty."""
    problem, row_sizes = _take_rows(segment, indices, keep)
    rows = design.as_dense(problem.rows)
    scores = rows.scores(anchor)
    losses = problem.weigh(problem.loss.value(scores, problem.labels))
    slopes = _weigh_slopes(problem, scores)
    if problem.loss.nonnegative:
        # A tangent that pulls where the core does not resist would cost more than the plane of 0.
        pays = base.row_sum(slopes**2) * _find_leverages(rows, metric) <= losses
        losses = jnp.where(pays, losses, 0)
        slopes = jnp.where(pays[None], slopes, 0)
    gradients = (slopes.T[:, :, None] * rows.matrix[:, None]).reshape(len(indices), -1)
    sizes = problem.weigh(parabolas.measure_terms(problem, scores, row_sizes)).T

    l2 = jnp.where(keep, problem.l2, 0)
    penalties = l2 / 2 * jnp.sum(anchor**2)
    attained = certificates.sample_losses(problem, anchor, row_sizes)
    return Terms(
        loss=losses + penalties,
        gradient=gradients + l2[:, None] * anchor.reshape(1, -1),
        sizes=sizes + jnp.column_stack([penalties, l2 * jnp.abs(anchor).sum()]),
        attained=attained + certificates.penalty(l2, anchor, len(indices)),
    )


def _bound_doubled(
    segment: SegmentData, fit: CoreFit, terms: Terms, l2: jax.Array, count: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Bounds the least of each core's parabola with each of these terms, and gives the steps."""
    anchors = fit.anchor.reshape(len(l2), -1)
    hessians = fit.parabola.hessian
    expansions = Expansion(
        anchor=fit.anchor,
        scores=jnp.zeros((len(l2), 0)),
        losses=terms.loss,
        gradients=terms.gradient,
        hessian=hessians,
        loss_size=terms.sizes[..., 0],
        gradient_size=terms.sizes[..., 1],
    )
    if segment.domain is None and not segment.model.penalised:
        return jax.vmap(_bound_least_squares)(expansions, count), jnp.zeros_like(terms.loss)
    if _is_linear(segment):
        weights = jnp.broadcast_to(anchors[:, None], terms.gradient.shape)
    else:
        weights = _minimise(segment, hessians, l2, terms.gradient, anchors)

    def bound(
        l2: jax.Array, expansion: Expansion, parabola: Parabola, weights: jax.Array, count: Index
    ) -> tuple[jax.Array, jax.Array]:
        problem = dataclasses.replace(segment.cut(0, 1)[0], l2=l2)
        lower = parabolas.bound_below(problem, expansion, parabola, weights, count)
        return lower, parabola.metric.measure(weights - expansion.anchor.reshape(1, -1))

    return jax.vmap(bound)(l2, expansions, fit.parabola, weights, count)


def _bound_least_squares(expansion: Expansion, count: Index) -> jax.Array:
    """Bounds the minima of quadratics over all weights, where no domain limits a leftover slope.

    What limits it instead is that no direction is flatter than the rank's tolerance.
    """
    hessian = expansion.hessian
    gradients = expansion.gradients
    steps = -quadratic.solve(hessian, gradients)
    # A second step takes out what the solver's ridge left.
    steps -= quadratic.solve(hessian, gradients + numerics.product(steps, hessian))
    slopes = gradients + numerics.product(steps, hessian)
    sizes = jnp.sqrt(jnp.diag(hessian))
    leftover = jnp.where(slopes == 0, 0, slopes / sizes[None] / RANK_TOLERANCE)
    lower = expansion.losses + jnp.sum((gradients + slopes) * steps - leftover**2, axis=1) / 2

    distance = 2 * jnp.abs(expansion.anchor).max() + jnp.abs(steps).max(axis=1)
    size = expansion.loss_size + expansion.gradient_size * distance
    size += numerics.product(jnp.abs(steps), sizes) ** 2
    lower -= _EPS * (count + 4 * len(hessian) + 32) * size
    return jnp.where(jnp.isfinite(lower), lower, -jnp.inf)


def _minimise(
    segment: SegmentData, hessians: jax.Array, l2: jax.Array, slopes: jax.Array, anchors: jax.Array
) -> jax.Array:
    """Finds where each quadratic is least with its penalty. `slopes` are `(boxes, n, size)`."""
    hessians += l2[:, None, None] * jnp.eye(anchors.shape[1])[None]
    slopes += (l2[:, None] * anchors)[:, None]
    return quadratic.minimise_all(hessians, slopes, anchors, segment.domain)


def _weigh_slopes(problem: Problem, scores: jax.Array) -> jax.Array:
    return problem.weigh(problem.loss.gradient(scores, problem.labels))


def _find_leverages(rows: design.DenseRows, metric: StepNorm) -> jax.Array:
    """Returns the square of how far each row's score can move with a step of length one."""
    return jnp.sum(numerics.product(rows.matrix, metric.inverse.T) ** 2, axis=1)


def _is_linear(segment: SegmentData) -> bool:
    return segment.model.score_loss.closed_form is base.ClosedForm.LINEAR
