"""The ensemble's optimizer: networks with replay learn beside `auto`, and all are mixed.

`models/ensemble.py` has the model, which makes the predictions.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret._core import errors, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.losses.base import Loss
from rolling_regret.models import base as models
from rolling_regret.models import ensemble as ensembles
from rolling_regret.models.ensemble import Ensemble, Networks, Weights
from rolling_regret.models.linear import Linear
from rolling_regret.optimizers import auto, averages, base, mixing
from rolling_regret.optimizers.linear_sample import linear_sample

_BUFFER_SIZE = 4096
_NUM_REPLAYED = 15  # Earlier samples that each network trains on, beside the new one.
_STEP_SIZES = np.array([0.003, 0.03, 0.003])  # One for each network.
_HORIZONS = np.array([_BUFFER_SIZE, 64, _BUFFER_SIZE])  # How far back each network replays.
_RMSPROP_DECAY = 0.99
_WEIGHT_DECAY = 0.01  # Towards the initial weights.
_WARMUP_SAMPLES = 16  # After these, outliers are clipped before they move the moments.
_MAX_DEVIATIONS = 30  # Where they are clipped, in standard deviations.
_GOLDEN_FRACTION = 0x9E3779B9  # 2^32 divided by the golden ratio.

# A row of the buffer is a sample's features, and then these.
_LABEL_COLUMN = -2
_WEIGHT_COLUMN = -1


@serialise.stored(
    "count",
    "linear",
    "buffer",
    second_moments="squares",
    initial_networks="first",
    temperature_scale="scale",
)
class EnsembleState(NamedTuple):
    """State of `ensemble`.

    Attributes:
        count: Samples so far whose weight was above 0.
        linear: The state of `auto`, which trains the linear member.
        second_moments: RMSProp's averages for the networks.
        initial_networks: The networks' initial weights, which they decay towards.
        buffer: The latest samples: their features, then the label and the weight.
        temperature_scale: What sets the mixture's temperature: for classes the largest sample
            weight, and for numbers the mixability gap.
    """

    count: jax.Array  # type: ignore[assignment]
    linear: PyTree
    second_moments: Networks
    initial_networks: Networks
    buffer: jax.Array
    temperature_scale: jax.Array


def ensemble(
    num_features: int, num_classes: int | None = None, window: int = 1000, *, label_delay: int = 0
) -> tuple[optax.GradientTransformationExtraArgs, Ensemble]:
    """Makes an optimizer and its model with nothing to tune, for data that is not linear.

    Three small networks each train on the new sample and 15 earlier ones. Their predictions and
    those of `auto` are mixed by fixed share. For classes, over any `window` consecutive samples::

        log loss <= each member's log loss + (ln(4 window) + 1) * the largest sample weight

    For numbers, `theory.mixture_bound` holds. The state holds the last 4,096 samples.

    Args:
        num_features: The width of a row, up to 1,024. Scale it, and add a constant, as for `auto`.
        num_classes: None for numbers, which have the squared loss.
        window: The number of samples over which performance matters.
        label_delay: By how many samples the labels are late. The bounds are for none.

    Returns:
        The optimizer and the model, to pass together to `run` or `scan_stream`.

    Examples:
        >>> features = np.random.default_rng(0).uniform(-1, 1, (1500, 2))
        >>> labels = 1 * (features[:, 0] * features[:, 1] > 0)
        >>> optimizer, model = rr.ensemble(2, num_classes=2)
        >>> result = rr.run(optimizer, model, (features, labels))
        >>> bool(np.mean(result.predictions[500:] == labels[500:]) > 0.9)
        True
    """
    return optimizer(window, label_delay), Ensemble(num_features, num_classes)


def optimizer(window: int, label_delay: int = 0) -> base.Rule:
    """Makes the optimizer for any `Ensemble`, whose shape it reads off the weights."""
    errors.check_number("window", window, positive=True)
    errors.check_count("label_delay", label_delay, least=0)
    return _make_rule(window, base.Static(label_delay))


def _make_rule(window: int, label_delay: base.Static) -> base.Rule:
    """Builds the optimizer from arguments that can pass through jit."""
    linear_optimizer = auto.auto(window, label_delay=label_delay.value)

    def init(params: PyTree) -> EnsembleState:
        if not isinstance(params, Weights):
            raise errors.InputError("The ensemble's optimizer needs the model that came with it.")
        _, num_features = params.linear.shape
        return EnsembleState(
            count=base.new_counter(),
            linear=linear_optimizer.init(params.linear),
            second_moments=averages.zeros_like(params.networks),
            initial_networks=jax.tree.map(jnp.array, params.networks),
            buffer=jnp.zeros((_BUFFER_SIZE, num_features + 2)),
            temperature_scale=jnp.zeros(()),
        )

    def update(
        updates: PyTree,
        state: EnsembleState,
        params: PyTree = None,
        *,
        sample: models.Sample | None = None,
        **extras: PyTree,
    ) -> tuple[Weights, EnsembleState]:
        del updates  # Each member differentiates its own loss.
        if sample is None:
            raise errors.InputError(
                "The ensemble learns under run or scan_stream, a sample at a time."
            )
        head = _linear_member(params)
        weight = 1.0 if sample.weight is None else sample.weight
        mixture_weights, temperature_scale = _reweight_members(
            head, params, state, sample._replace(weight=weight), extras["value"], window
        )
        linear_weights, linear_state = _train_linear(
            linear_optimizer, head, params.linear, state.linear, sample
        )

        # A sample of weight 0 is not counted, so the next one overwrites it.
        row = jnp.append(sample.features, jnp.array([sample.label, weight]))
        row = row.astype(state.buffer.dtype)
        slot = state.count % _BUFFER_SIZE
        has_weight = weight > 0
        state = state._replace(
            count=state.count + has_weight,
            linear=linear_state,
            buffer=jax.lax.dynamic_update_index_in_dim(state.buffer, row, slot, 0),
            temperature_scale=temperature_scale,
        )
        moments = _update_moments(params.moments, row[:_WEIGHT_COLUMN], state.count)
        new_params = params._replace(
            linear=linear_weights,
            moments=jnp.where(has_weight, moments, params.moments),
            shares=mixture_weights,
        )

        network_steps, second_moments = _train_networks(head.score_loss, new_params, state)
        no_steps = optax.tree.zeros_like(network_steps)
        network_steps = optax.tree.where(has_weight, network_steps, no_steps)
        second_moments = optax.tree.where(has_weight, second_moments, state.second_moments)
        steps = optax.tree.sub(new_params, params)._replace(networks=network_steps)
        return steps, state._replace(second_moments=second_moments)

    return base.make_rule(init, update, base.Recipe(_make_rule, (window, label_delay)))


def _linear_member(params: Weights) -> Linear:
    """Returns the linear model that these weights imply. All the members have its loss."""
    num_scores, num_features = params.linear.shape
    num_classes = num_scores if num_scores > 1 else None
    return Ensemble(num_features, num_classes).head


def _reweight_members(
    head: Linear,
    params: Weights,
    state: EnsembleState,
    sample: models.Sample,
    mixture_loss: jax.Array,
    window: int,
) -> tuple[jax.Array, jax.Array]:
    """Returns the mixture weights and the temperature's scale after a sample that has a weight."""

    def member_loss(scores: jax.Array) -> jax.Array:
        return head.evaluate_scores(scores, sample.label, sample.weight).loss

    member_scores = ensembles.predict_members(params, sample.features[None])[:, 0]
    losses = jax.vmap(member_loss)(member_scores)
    scale = state.temperature_scale
    if not head.classifies:
        return mixing.reweight_adaptively(params.shares, scale, losses, mixture_loss, window)
    # A mean of probabilities loses no more than the mix loss, at any temperature from the weight.
    temperature = jnp.maximum(scale, sample.weight).astype(scale.dtype)
    posterior, _ = mixing.reweight(params.shares, losses, temperature)
    return mixing.share_evenly(posterior, window).astype(params.shares.dtype), temperature


def _train_linear(
    linear_optimizer: optax.GradientTransformationExtraArgs,
    head: Linear,
    weights: jax.Array,
    opt_state: PyTree,
    sample: models.Sample,
) -> tuple[PyTree, PyTree]:
    """Returns the linear member's weights and optimizer state after the sample."""
    result = head.evaluate(weights, sample.features, sample.label, sample.noise, sample.weight)
    extras = base.make_extras(
        result.loss.mean(), result.gradient, head.objective(sample), linear_sample(head, sample)
    )
    steps, opt_state = base.call_update(
        linear_optimizer, result.gradient, opt_state, weights, extras
    )
    return optax.apply_updates(weights, steps), opt_state


def _update_moments(moments: jax.Array, values: jax.Array, count: jax.Array) -> jax.Array:
    """Updates running means and variances, over about as many samples as the buffer holds."""
    mean, variance = moments
    rate = 1 / jnp.clip(count, 1, _BUFFER_SIZE)
    is_settled = (count > _WARMUP_SAMPLES) & (variance > 0)
    # Until then, a deviation is only kept small enough to be squared in float32.
    max_deviation = jnp.where(is_settled, _MAX_DEVIATIONS * jnp.sqrt(variance), 1e18)
    deviation = jnp.clip(values - mean, -max_deviation, max_deviation)
    new_mean = mean + rate * deviation
    new_variance = (1 - rate) * (variance + rate * deviation**2)
    return jnp.array([new_mean, new_variance], moments.dtype)


def _draw_batches(state: EnsembleState) -> jax.Array:
    """Returns, for each network, the buffer's newest row and some earlier ones.

    Their ages are log-uniform, one from each of equal strata. Rotation by the golden ratio moves
    them through the strata, with no need of a random key.
    """
    offset = (state.count.astype(jnp.uint32) * jnp.uint32(_GOLDEN_FRACTION) >> 8) / 2**24
    quantiles = (np.arange(_NUM_REPLAYED) + offset) / _NUM_REPLAYED
    horizons = jnp.clip(state.count, 1, _HORIZONS)[:, None]
    ages = jnp.floor(horizons ** quantiles[None]).astype(jnp.int32)
    ages = jnp.minimum(ages, horizons - 1)
    ages = jnp.pad(ages, ((0, 0), (1, 0)))  # The newest row has the age 0.
    return state.buffer[(state.count - 1 - ages) % _BUFFER_SIZE]


def _train_networks(loss: Loss, params: Weights, state: EnsembleState) -> tuple[Networks, Networks]:
    """Returns each network's RMSProp step on its own batch, and the new second moments."""
    batches = _draw_batches(state)
    standard = ensembles.standardise(params.moments, batches[..., :_WEIGHT_COLUMN])
    features = standard[..., :-1]  # The last column is the label.
    labels = standard[..., -1]
    if loss.classifies:  # Class numbers are not standardised.
        labels = batches[..., _LABEL_COLUMN].astype(jnp.int32)
    sample_weights = batches[..., _WEIGHT_COLUMN]
    sample_weights /= jnp.maximum(sample_weights.sum(axis=1, keepdims=True), 1e-30)

    def total_loss(networks: Networks) -> jax.Array:
        scores = ensembles.run_networks(params._replace(networks=networks), features)
        return jnp.sum(jax.vmap(loss.value)(scores, labels) * sample_weights)

    gradients = jax.grad(total_loss)(params.networks)
    second_moments = jax.tree.map(
        lambda v, g: averages.update_second_moment(v, g, _RMSPROP_DECAY),
        state.second_moments,
        gradients,
    )
    bias_correction = 1 - _RMSPROP_DECAY ** jnp.maximum(state.count, 1)

    def step(
        gradient: jax.Array, second_moment: jax.Array, weights: jax.Array, initial: jax.Array
    ) -> jax.Array:
        # Only the last network has weights for the Fourier features.
        step_sizes = jnp.asarray(_STEP_SIZES[-len(weights) :], weights.dtype)
        step_sizes = step_sizes.reshape(-1, *[1] * (weights.ndim - 1))
        direction = gradient * jax.lax.rsqrt(second_moment / bias_correction + 1e-12)
        return -step_sizes * (direction + _WEIGHT_DECAY * (weights - initial))

    steps = jax.tree.map(step, gradients, second_moments, params.networks, state.initial_networks)
    return steps, second_moments
