"""A whole stream as one pure function of pytrees, for jit, vmap and grad."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

from rolling_regret import domains
from rolling_regret._core import chunks, errors, pytrees, shapes
from rolling_regret._core.pytrees import PyTree
from rolling_regret.models import base as models
from rolling_regret.models import custom
from rolling_regret.optimizers import base as optimizers
from rolling_regret.scan import late_labels, step
from rolling_regret.scan import state as state_lib
from rolling_regret.scan.engines import batched, dense, prefixes
from rolling_regret.scan.state import RunState, flush


def init_state(
    optimizer: optax.GradientTransformation,
    model: models.Model | custom.LossFunction,
    params: PyTree | None = None,
    key: jax.Array | None = None,
) -> RunState:
    """Returns the state before the first sample, for `scan_stream`. It is a pytree of arrays.

    Args:
        optimizer: Any optax transformation.
        model: A `Linear`, a `Network`, a `Custom`, or a function `loss(params, features, label)`.
        params: The initial weights. By default the model's own, drawn from the key.
        key: A random key, for those weights and the model's draws. By default that of seed 0.

    >>> rr.init_state(rr.ogd(0.1), rr.Linear("hinge", num_features=4, num_classes=3)).params.shape
    (3, 4)
    """
    optimizers.check_optimizer(optimizer)
    if key is None:
        key = jax.random.key(0)
    init_key, draw_key = jax.random.split(_as_default_key(key))
    model = custom.as_model(model)
    if params is None:
        params = _init_params(optimizer, model, init_key)
    params = pytrees.copy(_cast_to_float(model.weights_of(params)))
    opt_state = optimizers.init(optimizer, models.trainable_part(params))
    optimizers.check_state(opt_state)
    return RunState(params, opt_state, key=jax.random.key_data(draw_key), position=jnp.uint32(0))


def scan_stream(
    optimizer: optax.GradientTransformation,
    model: models.Model | custom.LossFunction,
    state: RunState,
    data: chunks.Chunk,
    *,
    batch_size: int = 1,
    label_delay: int = 0,
) -> tuple[RunState, step.Outputs]:
    """Scores each sample and then learns from it, in one `lax.scan`.

    This is pure, so it goes under `jax.jit`, `jax.vmap` and `jax.grad`, also with traced numbers
    in the optimizer or the model. It takes the same steps as `run`. It cannot refuse a value,
    so a label that is no class number gives a loss of NaN.

    Args:
        optimizer: Any optax transformation. It is also passed `value`, `grad` and `value_fn`.
        model: As for `init_state`.
        state: From `init_state`, an earlier call, or `run`.
        data: `(features, labels)`: dense arrays, or pytrees of them, with n samples on axis 0.
            A third entry gives the samples' weights, `(n,)`.
        batch_size: Samples per update, as for `run`. It sets shapes, so it cannot be traced. The
            state keeps its structure only if `n - label_delay` is a multiple of it. A
            `Stateful` model without a `score` also adds its last batch to the first state.
        label_delay: As for `run`: each sample is learnt so many samples after it is scored, and
            the last so many are not learnt. It cannot be traced either.

    Returns:
        The state after the last sample, whose `params` are current; and the outputs, which have
        `losses` and `predictions` of the shape `(n,)`, and a `Custom` loss's metrics as `aux`.

    >>> model, data = rr.Linear("squared", 1), (jnp.ones((3, 1)), jnp.full(3, 4.0))
    >>> def losses(step_size):
    ...     optimizer = rr.ogd(step_size)
    ...     return rr.scan_stream(optimizer, model, rr.init_state(optimizer, model), data)[1].losses
    >>> jax.jit(jax.vmap(losses))(jnp.array([0.5, 1.0])).tolist()
    [[8.0, 2.0, 0.5], [8.0, 0.0, 0.0]]
    """
    model = custom.as_model(model)
    recipe = optimizers.get_recipe(optimizer)
    errors.check_count("batch_size", batch_size)
    errors.check_count("label_delay", label_delay, least=0)
    check_state(optimizer, state)
    features, labels, weights = jax.tree.map(_to_device, chunks.parts(data))
    model.check_shapes(features, labels)
    num_new = pytrees.length((features, labels))
    if weights is not None:
        shapes.check("Sample weights", weights, (num_new,))

    state = flush(state, recipe)
    num_pending = state_lib.count_pending(state.pending)
    rows = (features, labels, weights)
    if num_pending or batch_size > 1:
        rows = state_lib.prepend_pending(state.pending, rows, jnp)
    samples = _draw_samples(model, state, rows, num_pending + num_new)
    train_state = step.TrainState(state.params, state.opt_state)
    train_state = _vary_like(train_state, (recipe, model, train_state, samples))

    num_labelled = num_pending + max(num_new - label_delay, 0)
    recent = state.recent
    if model.mixes_samples and batch_size > 1 and num_new:
        with_recent = state_lib.prepend_recent(recent, rows, batch_size, jnp)
        last_batch = pytrees.take(with_recent, slice(batch_size))
        train_state, outputs = _scan_prefixes(
            recipe.build(), model, train_state, samples, last_batch, label_delay, num_pending
        )
        learnt = batch_size + np.arange(num_labelled)
        recent = state_lib.take_recent(with_recent, learnt, batch_size)
    elif label_delay and num_new:
        train_state, outputs = _scan_late_labels(
            recipe.build(), model, train_state, samples, batch_size, label_delay, num_pending
        )
    else:
        train_state, outputs = _scan_in_order(
            recipe.build(), model, train_state, samples, batch_size
        )
        outputs = pytrees.take(outputs, slice(num_pending, None))

    num_learnt = num_labelled - num_labelled % batch_size
    position = state.position
    if not isinstance(position, int):
        position = jnp.uint32(position)
    state = RunState(
        params=train_state.params,
        opt_state=train_state.opt_state,
        key=state.key,
        position=position + num_learnt,
        pending=state_lib.take_pending(rows, np.arange(num_learnt, num_labelled)),
        recent=recent,
    )
    return state, _mask_unknown_classes(model, labels, outputs)


def check_state(optimizer: optax.GradientTransformation, state: RunState) -> None:
    """Raises `InputError` unless this optimizer can continue from the state."""
    optimizers.check_optimizer(optimizer)
    if not isinstance(state, RunState):
        raise errors.InputError(f"state must be an earlier result's state, not {type(state)}.")
    shapes.check("The position of one run's state", state.position, ())
    expected = jax.eval_shape(optimizer.init, models.trainable_part(state.params))
    if jax.tree.structure(expected) != jax.tree.structure(state.opt_state):  # type: ignore[operator]
        raise errors.InputError(
            "This state is that of another kind of optimizer. To go on from its weights, pass "
            "params=result.params instead."
        )


def _scan_in_order(
    optimizer: optax.GradientTransformationExtraArgs,
    model: models.Model,
    train_state: step.TrainState,
    samples: models.Sample,
    batch_size: int,
) -> tuple[step.TrainState, step.Outputs]:
    """Scores and learns one batch after another. An unfinished last batch is only scored."""
    if batch_size == 1:
        return jax.lax.scan(functools.partial(step.learn, optimizer, model), train_state, samples)

    def learn_batch(
        train_state: step.TrainState, batch: models.Sample
    ) -> tuple[step.TrainState, step.Outputs]:
        evaluation = model.evaluate_batch(train_state.params, batch)
        train_state = step.learn_batch(optimizer, model, train_state, batch, evaluation)
        return train_state, step.to_outputs(evaluation)

    end = pytrees.length(samples) // batch_size * batch_size
    batches = pytrees.split_into_groups(pytrees.take(samples, slice(end)), batch_size)
    unfinished = pytrees.take(samples, slice(end, None))
    train_state, outputs = jax.lax.scan(learn_batch, train_state, batches)
    outputs = pytrees.merge_groups(outputs)
    if pytrees.length(unfinished):
        evaluation = model.evaluate_batch(train_state.params, unfinished)
        outputs = _concatenate(outputs, step.to_outputs(evaluation))
    return train_state, outputs


def _interleave(
    samples: models.Sample, label_delay: int, num_pending: int
) -> tuple[Callable[[np.ndarray], models.Sample], np.ndarray]:
    """Gives a function that takes the samples of some steps, and which of all steps learn.

    The order depends only on counts, so it is worked out on the samples' indices while tracing.
    """
    new_indices = np.arange(num_pending, pytrees.length(samples))
    _, order, learn = late_labels.interleave(None, new_indices, label_delay)
    order = np.append(np.arange(num_pending), order)
    learn = np.append(np.ones(num_pending, bool), learn)
    # As in `run`, a row's noise is set by the number of samples that were learnt before it.
    noise_order = np.cumsum(learn) - learn

    def take_rows(rows: np.ndarray) -> models.Sample:
        taken = pytrees.take(samples._replace(noise=None), order[rows])
        return taken._replace(noise=pytrees.take(samples.noise, noise_order[rows]))

    return take_rows, learn


def _scan_prefixes(
    optimizer: optax.GradientTransformationExtraArgs,
    model: models.Model,
    train_state: step.TrainState,
    samples: models.Sample,
    last_batch: chunks.Chunk,
    label_delay: int,
    num_pending: int,
) -> tuple[step.TrainState, step.Outputs]:
    """Scans batches of a model that mixes its samples. The first `num_pending` have no outputs."""
    learn = np.ones(pytrees.length(samples), bool)
    reported = np.arange(num_pending, len(learn))
    if label_delay:
        take_rows, learn = _interleave(samples, label_delay, num_pending)
        samples = take_rows(np.arange(len(learn)))
        reported = np.flatnonzero(~learn)
    train_state, outputs = prefixes.scan_samples(
        optimizer, model, train_state, samples, learn, last_batch
    )
    return train_state, pytrees.take(outputs, reported)


def _scan_late_labels(
    optimizer: optax.GradientTransformationExtraArgs,
    model: models.Model,
    train_state: step.TrainState,
    samples: models.Sample,
    batch_size: int,
    label_delay: int,
    num_pending: int,
) -> tuple[step.TrainState, step.Outputs]:
    """Scores and learns the samples in the order of `late_labels.interleave`.

    The first `num_pending` samples have their labels already, and have no outputs.
    """
    take_rows, learn = _interleave(samples, label_delay, num_pending)
    if batch_size > 1:
        schedule = batched.schedule_scoring_first(learn, batch_size)
        batches = pytrees.split_into_groups(take_rows(schedule.rows), batch_size)
        loop = dense.Loop(jax.lax.scan, branches=False)
        train_state, outputs = batched.scan_batches(
            optimizer, model, train_state, schedule.actions, batches, loop
        )
        return train_state, pytrees.take(outputs, np.flatnonzero(schedule.is_reported)[~learn])

    scored_rows = np.flatnonzero(~learn)
    learnt_rows = np.flatnonzero(learn)
    if num_pending:
        pending = take_rows(learnt_rows[:num_pending])
        train_state, _ = _scan_in_order(optimizer, model, train_state, pending, batch_size=1)
    return _scan_pairs(
        optimizer, model, train_state, take_rows(scored_rows), take_rows(learnt_rows[num_pending:])
    )


def _scan_pairs(
    optimizer: optax.GradientTransformationExtraArgs,
    model: models.Model,
    train_state: step.TrainState,
    to_score: models.Sample,
    to_learn: models.Sample,
) -> tuple[step.TrainState, step.Outputs]:
    """Scores one sample and learns an earlier one in each step, which needs no branch.

    The samples that come before the first label all meet the same weights, and are scored at once.
    """

    def score_and_learn(
        train_state: step.TrainState, pair: tuple[models.Sample, models.Sample]
    ) -> tuple[step.TrainState, step.Outputs]:
        new_sample, labelled_sample = pair
        after, _ = step.learn(optimizer, model, train_state, labelled_sample)
        return after, step.score(model, train_state.params, new_sample)

    num_early = pytrees.length(to_score) - pytrees.length(to_learn)
    early = pytrees.take(to_score, slice(num_early))
    later = pytrees.take(to_score, slice(num_early, None))
    early_outputs = jax.vmap(functools.partial(step.score, model, train_state.params))(early)
    train_state, later_outputs = jax.lax.scan(score_and_learn, train_state, (later, to_learn))
    return train_state, _concatenate(early_outputs, later_outputs)


def _concatenate(first: step.Outputs, second: step.Outputs) -> step.Outputs:
    return jax.tree.map(lambda *arrays: jnp.concatenate(arrays), first, second)


def _draw_samples(
    model: models.Model, state: RunState, rows: chunks.Chunk, count: int
) -> models.Sample:
    """Joins the rows with the model's noise for the next `count` positions in the stream."""
    if isinstance(state.position, int):
        first_high, first_low = divmod(state.position, 2**32)
    else:
        first_high = 0
        first_low = state.position
    low = jnp.uint32(first_low) + jnp.arange(count, dtype=jnp.uint32)
    has_wrapped = low < jnp.uint32(first_low)
    high = jnp.uint32(first_high) + has_wrapped
    features, labels, weights = rows
    return models.Sample(features, labels, step.draw_noise(model, state.key, low, high), weights)


def _mask_unknown_classes(
    model: models.Model, labels: jax.Array, outputs: step.Outputs
) -> step.Outputs:
    """Sets the loss to NaN wherever a classifier's label is no class number."""
    num_classes = getattr(model, "num_classes", None)
    if not model.classifies or not num_classes:
        return outputs
    is_class = (labels >= 0) & (labels < num_classes) & (labels % 1 == 0)
    return outputs._replace(losses=jnp.where(is_class, outputs.losses, jnp.nan))


def _vary_like(carry: PyTree, inputs: PyTree) -> PyTree:
    """Makes a scan's carry vary over the same mesh axes as its inputs, as `shard_map` requires.

    The carry's values do not change: it only comes to depend on one number of each traced input.
    """
    tracers = [
        leaf
        for leaf in jax.tree.leaves(inputs)
        if pytrees.is_traced(leaf) and leaf.size and not pytrees.is_key(leaf)
    ]
    if not tracers or jax.sharding.get_abstract_mesh().empty:
        return carry
    varying_flag = jnp.stack([tracer.ravel()[0] != 0 for tracer in tracers]).any()
    return jax.tree.map(lambda leaf: jnp.where(varying_flag, leaf, leaf), carry)


def _init_params(
    optimizer: optax.GradientTransformation, model: models.Model, key: jax.Array
) -> PyTree:
    """Returns the model's initial weights. Zeros are projected on a domain that excludes them."""
    params = model.init(key)
    domain = getattr(optimizer, "domain", None)
    if domain and not model.is_random and not domains.holds_zero(domain):
        return domain.project(params)
    return params


def _cast_to_float(params: PyTree) -> PyTree:
    """Turns trained weights that are whole numbers into floats, or updates would round away."""

    def cast(leaf: jax.typing.ArrayLike) -> jax.typing.ArrayLike:
        models.check_weight(leaf)
        if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact):
            return leaf
        return jnp.asarray(leaf, float)

    floats = jax.tree.map(cast, models.trainable_part(params))
    if isinstance(params, models.Variables):
        return params._replace(params=floats)
    return floats


def _as_default_key(key: object) -> jax.Array:
    """Makes a typed key of JAX's default kind from any key, typed or raw."""
    if not isinstance(key, jax.Array | np.ndarray):
        raise errors.InputError(f"key must be a random key, like jax.random.key(0), not {key!r}.")
    default_key = jax.random.key(0)
    if isinstance(key, jax.Array) and pytrees.is_key(key):
        typed_key = key
    else:
        shapes.check("key", key, jax.random.key_data(default_key).shape)
        typed_key = jax.random.wrap_key_data(jnp.asarray(key))
    shapes.check("key", typed_key, ())
    if typed_key.dtype == default_key.dtype:
        return typed_key
    return jax.random.key(jax.random.bits(typed_key))


def _to_device(leaf: object) -> jax.Array:
    """Converts a dense array or a frame to a JAX array, and refuses anything else."""
    if hasattr(leaf, "__arrow_c_stream__"):
        leaf = chunks.as_array(leaf)
    if not isinstance(leaf, jax.Array | np.ndarray) or leaf.dtype == object:
        raise errors.InputError(
            f"scan_stream takes dense arrays of numbers, not {type(leaf).__name__}. For lists, "
            "sparse rows or chunks, use run."
        )
    return jnp.asarray(leaf)
