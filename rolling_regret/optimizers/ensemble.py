"""`ensemble`: how networks with replay and `auto` learn side by side, and share the prediction."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret._core import errors
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.models import ensemble as ensembles
from rolling_regret.models.ensemble import Ensemble, Networks, Weights
from rolling_regret.optimizers import auto, base, mixing
from rolling_regret.optimizers.linear_sample import linear_sample

_BUFFER, _REPLAYED = 4096, 15
_STEPS, _HORIZONS = np.array([0.003, 0.03, 0.003]), np.array([_BUFFER, 64, _BUFFER])
_DECAY, _SHRINK = 0.99, 0.01
_MOST_DEVIATIONS, _FIRST_SAMPLES = 30, 16  # After those, no value moves the moments further.
_GOLDEN = 0x9E3779B9


class EnsembleState(NamedTuple):
    """State of `ensemble`.

    Attributes:
        linear: That of `auto`, and `squares` RMSProp's for the networks.
        first: The networks' initial weights, which they decay towards.
        buffer: The latest samples: their features, then the label and the weight.
        scale: What sets the mixture's temperature: the largest weight, or for numbers the gap.
    """

    count: jax.Array  # type: ignore[assignment]
    linear: PyTree
    squares: Networks
    first: Networks
    buffer: jax.Array
    scale: jax.Array


def ensemble(
    num_features: int, num_classes: int | None = None, window: int = 1000, *, label_delay: int = 0
) -> tuple[optax.GradientTransformationExtraArgs, Ensemble]:
    """An optimizer and its model with nothing to tune, for data that is not linear.

    Three small networks each train on the new sample and 15 earlier ones. Their predictions and
    those of `auto` are mixed by fixed share. For classes, the log loss of any `window` consecutive
    samples is at most `ln(4 window) + 1` above that of each member, times the largest weight. For
    numbers, `theory.mixture_bound` holds. The state holds the last 4,096 samples.

    Args:
        num_features: The width of a row, up to 1,024. Scale it, and add a constant, as for `auto`.
        num_classes: None for numbers, which have the squared loss.
        window: The number of samples over which performance matters.
        label_delay: By how many samples the labels are late. The bounds are for none.

    >>> features = np.random.default_rng(0).uniform(-1, 1, (1500, 2))
    >>> labels = 1 * (features[:, 0] * features[:, 1] > 0)
    >>> result = rr.run(*rr.ensemble(2, num_classes=2), (features, labels))
    >>> bool(np.mean(result.predictions[500:] == labels[500:]) > 0.9)
    True
    """
    return optimizer(window, label_delay), Ensemble(num_features, num_classes)


def optimizer(window: Any, label_delay: int = 0) -> base.Rule:
    """For any `Ensemble`, whose shape it reads off the weights."""
    errors.check_number("window", window, positive=True)
    errors.check_count("label_delay", label_delay, least=0)
    return _optimizer(window, base.Static(label_delay))


def _optimizer(window: Any, delay: base.Static) -> base.Rule:
    linear = auto.auto(window, label_delay=delay.value)

    def init(params: Weights) -> EnsembleState:
        if not isinstance(params, Weights):
            raise errors.InputError("The ensemble's optimizer needs the model that came with it.")
        buffer = jnp.zeros((_BUFFER, params.linear.shape[1] + 2))
        first = jax.tree.map(jnp.array, params.networks)
        squares = base.zero_moments(first)
        return EnsembleState(
            base.new_counter(), linear.init(params.linear), squares, first, buffer, jnp.zeros(())
        )

    def update(
        updates: PyTree,
        state: EnsembleState,
        params: Any = None,
        *,
        sample: models.Sample | None = None,
        **extras: Any,
    ) -> tuple[Weights, EnsembleState]:
        if sample is None:
            raise errors.InputError(
                "The ensemble learns under run or scan_stream, a sample at a time."
            )
        rows, width = params.linear.shape
        head = Ensemble(width, rows if rows > 1 else None).head
        weight = 1.0 if sample.weight is None else sample.weight
        each = ensembles.members(params, sample.features[None])[:, 0]
        losses = jax.vmap(lambda scores: head.evaluate_scores(scores, sample.label, weight)[0])(
            each
        )
        shares, scale = _reweighted(
            params.shares, state.scale, losses, extras["value"], weight, window, head.classifies
        )
        result = head.evaluate(params.linear, *sample)
        given = base.extras_of(
            result.loss.mean(), result.gradient, head.objective(sample), linear_sample(head, sample)
        )
        change, inner = base.call_update(
            linear, result.gradient, state.linear, params.linear, given
        )
        weights = optax.apply_updates(params.linear, change)

        row = jnp.append(sample.features, jnp.array([sample.label, weight])).astype(
            state.buffer.dtype
        )
        buffer = jax.lax.dynamic_update_index_in_dim(state.buffer, row, state.count % _BUFFER, 0)
        state = state._replace(
            count=state.count + (weight > 0), linear=inner, buffer=buffer, scale=scale
        )
        moments = jnp.where(
            weight > 0, _moments(params.moments, row[:-1], state.count), params.moments
        )
        after = params._replace(linear=weights, moments=moments, shares=shares)
        steps, squares = _trained(head.score_loss, after, state)
        steps, squares = optax.tree.where(
            weight > 0, (steps, squares), (optax.tree.zeros_like(steps), state.squares)
        )
        return optax.tree.sub(after, params)._replace(networks=steps), state._replace(
            squares=squares
        )

    return base.rule(init, update, base.Recipe(_optimizer, (window, delay)))


def _reweighted(
    shares: jax.Array,
    scale: jax.Array,
    losses: jax.Array,
    played: jax.Array,
    weight: Any,
    window: Any,
    classifies: bool,
) -> tuple[jax.Array, jax.Array]:
    if not classifies:
        return mixing.self_tuned(shares, scale, losses, played, window)
    # A mean of probabilities loses no more than the mix loss, at any temperature from the weight.
    scale = jnp.maximum(scale, weight).astype(scale.dtype)
    return mixing.shared(mixing.posterior(shares, losses, scale)[0], window).astype(
        shares.dtype
    ), scale


def _moments(moments: jax.Array, values: jax.Array, count: jax.Array) -> jax.Array:
    """Running ones, over about as many samples as the buffer holds."""
    (mean, variance), rate = moments, 1 / jnp.clip(count, 1, _BUFFER)
    most = jnp.where(
        (count > _FIRST_SAMPLES) & (variance > 0), _MOST_DEVIATIONS * jnp.sqrt(variance), 1e18
    )
    change = jnp.clip(values - mean, -most, most)
    return jnp.array(
        [mean + rate * change, (1 - rate) * (variance + rate * change**2)], moments.dtype
    )


def _trained(loss: Any, weights: Weights, state: EnsembleState) -> tuple[Networks, Networks]:
    """Each network's step on its own draw of samples, and RMSProp's new averages."""
    # Ages are log-uniform, one from each of equal strata, which a golden rotation moves through.
    turn = (state.count.astype(jnp.uint32) * jnp.uint32(_GOLDEN) >> 8) / 2**24
    strata = (np.arange(_REPLAYED) + turn) / _REPLAYED
    reach = jnp.clip(state.count, 1, _HORIZONS)
    ages = jnp.minimum(
        jnp.floor(reach[:, None] ** strata[None]).astype(jnp.int32), reach[:, None] - 1
    )
    batches = state.buffer[(state.count - 1 - jnp.pad(ages, ((0, 0), (1, 0)))) % _BUFFER]

    table = ensembles.standardised(weights.moments, batches[..., :-1])
    labels = batches[..., -2].astype(jnp.int32) if loss.classifies else table[..., -1]
    shares = batches[..., -1] / jnp.maximum(batches[..., -1].sum(axis=1, keepdims=True), 1e-30)

    def objective(networks: Networks) -> jax.Array:
        scores = ensembles.outputs(weights._replace(networks=networks), table[..., :-1])
        return jnp.sum(jax.vmap(loss.value)(scores, labels) * shares)

    gradients = jax.grad(objective)(weights.networks)
    squares = jax.tree.map(lambda v, g: base.second_moment(v, g, _DECAY), state.squares, gradients)
    debias = 1 - _DECAY ** jnp.maximum(state.count, 1)

    def descent(
        gradient: jax.Array, square: jax.Array, own: jax.Array, first: jax.Array
    ) -> jax.Array:
        size = jnp.asarray(_STEPS[-len(own) :], own.dtype).reshape(-1, *[1] * (own.ndim - 1))
        return -size * (gradient * jax.lax.rsqrt(square / debias + 1e-12) + _SHRINK * (own - first))

    return jax.tree.map(descent, gradients, squares, weights.networks, state.first), squares
