"""A whole stream as one pure function of pytrees, for jit, vmap and grad."""

import functools
from typing import Any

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
from rolling_regret.scan import state as state_lib
from rolling_regret.scan import step
from rolling_regret.scan.state import RunState, flush


def init_state(
    optimizer: optax.GradientTransformation,
    model: models.Model | custom.LossFunction,
    params: PyTree | None = None,
    key: jax.Array | None = None,
) -> RunState:
    """The state before the first sample, for `scan_stream`. It is a pytree of arrays.

    Args:
        optimizer: Any optax transformation.
        model: A `Linear`, a `Network`, a `Custom`, or a function `loss(params, features, label)`.
        params: The initial weights. By default the model's own, drawn from the key.
        key: A random key, for those weights and the model's draws. By default that of seed 0.

    >>> rr.init_state(rr.ogd(0.1), rr.Linear("hinge", num_features=4, num_classes=3)).params.shape
    (3, 4)
    """
    optimizers.check_optimizer(optimizer)
    init_key, draw_key = jax.random.split(_typed(jax.random.key(0) if key is None else key))
    if params is None:
        model, domain = custom.as_model(model), getattr(optimizer, "domain", None)
        params = model.init(init_key)
        if domain and not (model.is_random or domains.holds_zero(domain)):
            params = domain.project(params)
    params = custom.as_model(model).weights_of(params)
    floating = jax.tree.map(_floating, models.trained(params))
    params = pytrees.copy(
        params._replace(params=floating) if isinstance(params, models.Variables) else floating
    )
    optimizers.check_state(opt_state := optimizer.init(models.trained(params)))
    return RunState(params, opt_state, jax.random.key_data(draw_key), jnp.uint32(0))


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
            state keeps its structure only if n is a multiple of it.
        label_delay: As for `run`, without batches. The last so many samples are not learnt.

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
    model, recipe = custom.as_model(model), optimizers.recipe_of(optimizer)
    errors.check_count("batch_size", batch_size)
    errors.check_count("label_delay", label_delay, least=0)
    if label_delay and (batch_size > 1 or state.pending):
        raise errors.InputError(
            "scan_stream takes a batch_size or a label_delay. For both, use run."
        )
    check_state(optimizer, state)
    features, labels, weights = jax.tree.map(_on_device, chunks.parts(data))
    model.check_shapes(features, labels)
    count, state = pytrees.length((features, labels)), flush(state, recipe)
    if weights is not None:
        shapes.check("Sample weights", weights, (count,))
    held, rows = state_lib.pending_count(state.pending), (features, labels, weights)
    if held or batch_size > 1:
        rows, count = state_lib.after_pending(state.pending, rows, jnp), held + count
    noise = step.draws(model, state.key, *_halves(state.position, count))
    samples, learnt = models.Sample(*rows[:2], noise, rows[2]), count - count % batch_size
    learner = _varying(state[:2], (recipe, model, state[:2], samples))
    if label_delay:
        learnt = count = max(count - label_delay, 0)
        (params, opt_state), outputs = _delayed(recipe.build(), model, learner, samples, learnt)
    else:
        (params, opt_state), outputs = _scanned(recipe.build(), model, learner, samples, batch_size)
    if classes := model.classifies and getattr(model, "num_classes", None):
        is_class = (rows[1] >= 0) & (rows[1] < classes) & (rows[1] % 1 == 0)
        outputs = outputs._replace(losses=jnp.where(is_class, outputs.losses, jnp.nan))
    position = state.position if isinstance(state.position, int) else jnp.uint32(state.position)
    pending = state_lib.pending_of(rows, np.arange(learnt, count))
    state = RunState(params, opt_state, state.key, position + learnt, pending=pending)
    return state, pytrees.take(outputs, slice(held, None))


def _scanned(
    optimizer: optax.GradientTransformationExtraArgs,
    model: models.Model,
    learner: PyTree,
    samples: models.Sample,
    size: int,
) -> tuple[PyTree, step.Outputs]:
    if size == 1:
        return jax.lax.scan(functools.partial(step.learn, optimizer, model), learner, samples)

    def learn(learner: PyTree, batch: models.Sample) -> tuple[PyTree, step.Outputs]:
        found = model.evaluate_batch(learner[0], batch)
        return step.apply_batch(optimizer, model, learner, batch, found), step.outputs_of(found)

    end = pytrees.length(samples) // size * size
    whole, rest = (pytrees.take(samples, x) for x in (slice(end), slice(end, None)))
    learner, outputs = jax.lax.scan(learn, learner, pytrees.grouped(whole, size))
    parts = [pytrees.ungrouped(outputs)]
    parts += (
        [step.outputs_of(model.evaluate_batch(learner[0], rest))] if pytrees.length(rest) else []
    )
    return learner, jax.tree.map(lambda *x: jnp.concatenate(x), *parts)


def _delayed(
    optimizer: optax.GradientTransformationExtraArgs,
    model: models.Model,
    learner: PyTree,
    samples: models.Sample,
    learnt: int,
) -> tuple[PyTree, step.Outputs]:
    def both(learner: PyTree, pair: tuple[models.Sample, ...]) -> tuple[PyTree, step.Outputs]:
        return step.learn(optimizer, model, learner, pair[1])[0], step.score(
            model, learner[0], pair[0]
        )

    delay = pytrees.length(samples) - learnt
    first, *pairs = (
        pytrees.take(samples, x) for x in (slice(delay), slice(delay, None), slice(learnt))
    )
    early = jax.vmap(functools.partial(step.score, model, learner[0]))(first)
    learner, outputs = jax.lax.scan(both, learner, tuple(pairs))
    return learner, jax.tree.map(lambda *x: jnp.concatenate(x), early, outputs)


def _varying(tree: PyTree, sources: PyTree) -> PyTree:
    """Under `shard_map`, a scan's carry must vary over the same axes as all that goes into it."""
    traced = [
        x
        for x in jax.tree.leaves(sources)
        if pytrees.is_traced(x) and x.size and not pytrees.is_key(x)
    ]
    if not traced or jax.sharding.get_abstract_mesh().empty:
        return tree
    flag = jnp.stack([x.ravel()[0] != 0 for x in traced]).any()
    return jax.tree.map(lambda x: jnp.where(flag, x, x), tree)


def check_state(optimizer: optax.GradientTransformation, state: RunState) -> None:
    """Requires a state that this optimizer can go on from."""
    optimizers.check_optimizer(optimizer)
    if not isinstance(state, RunState):
        raise errors.InputError(f"state must be an earlier result's state, not {type(state)}.")
    shapes.check("The position of one run's state", state.position, ())
    expected = jax.eval_shape(optimizer.init, models.trained(state.params))
    if jax.tree.structure(expected) != jax.tree.structure(state.opt_state):  # type: ignore[operator]
        raise errors.InputError(
            "This state is that of another kind of optimizer. To go on from its weights, pass "
            "params=result.params instead."
        )


def _halves(position: Any, count: int) -> tuple[jax.Array, jax.Array]:
    high, low = divmod(position, 2**32) if isinstance(position, int) else (0, position)
    lows = jnp.uint32(low) + jnp.arange(count, dtype=jnp.uint32)
    return lows, jnp.uint32(high) + (lows < jnp.uint32(low))


def _typed(key: Any) -> jax.Array:
    """A key of JAX's default kind, from any key, old or new."""
    if not isinstance(key, jax.Array | np.ndarray):
        raise errors.InputError(f"key must be a random key, like jax.random.key(0), not {key!r}.")
    key = key if pytrees.is_key(key) else _wrapped(key)
    shapes.check("key", key, ())
    usual = jax.random.key(0)
    return key if key.dtype == usual.dtype else jax.random.key(jax.random.bits(key))


def _wrapped(key: Any) -> jax.Array:
    shapes.check("key", key, jax.random.key_data(jax.random.key(0)).shape)
    return jax.random.wrap_key_data(key)


def _floating(leaf: Any) -> Any:
    """Whole numbers as floats, since every update would be rounded away."""
    models.check_weight(leaf)
    return leaf if jnp.issubdtype(jnp.result_type(leaf), jnp.inexact) else jnp.asarray(leaf, float)


def _on_device(leaf: Any) -> jax.Array:
    leaf = chunks.as_array(leaf) if hasattr(leaf, "__arrow_c_stream__") else leaf
    if not isinstance(leaf, jax.Array | np.ndarray) or leaf.dtype == object:
        raise errors.InputError(
            f"scan_stream takes dense arrays of numbers, not {type(leaf).__name__}. For lists, "
            "sparse rows or chunks, use run."
        )
    return jnp.asarray(leaf)
