"""Defines the paper's two-layer network, with its probabilistic ReLU or a true one."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import losses
from rolling_regret._core import chunks, errors, numerics, pytrees, serialise, shapes
from rolling_regret.models import base, linear

ACTIVATIONS = ("scalar", "per_unit", "relu")
# The hidden layer's initial scale: He's usual one for a ReLU, and the small one of the theorems.
_HE_SCALE = 2**0.5
_SMALL_SCALE = 0.1
# The radius of w1 under each algorithm's default settings.
_RADII = {"dnn_gd": 1.5**0.5, "dnn_adam": (1.5 / (1 - 0.8)) ** 0.5}

_Params: TypeAlias = dict[str, jax.Array]


@pytrees.register_traced("rho", "radius", "unit")
@dataclasses.dataclass(frozen=True)
class Network(base.Differentiated):
    """The network `w1 . sigma(w2 z)`, with weights `{"w1": (n,), "w2": (n, d)}`.

    The probabilistic ReLU passes its input with probability `rho`. With two independent draws and
    their residuals r1 and r2, the paper's loss is `r1 * r2 / 2` (equation 2). The model learns from
    such draws, but reports their expectation, `(rho * w1 . w2 z - y)^2 / 2` (Lemma 3).

    With a true ReLU it may also have biases, another loss, and k classes or outputs. Then `w1` is
    `(k, n)`, and the biases are `b1` for the output and `b2` for the hidden units.

    Args:
        num_features: The length d of `z`.
        algorithm: Whose gradient estimate to use. "dnn_gd" differentiates `r1 * r2 / 2`, and
            "dnn_adam" differentiates `r1 * r2` with r1 held fixed. Both are unbiased.
        hidden: The number n of hidden units.
        activation: "scalar" for one draw shared by all units, "per_unit" for a mask, or "relu" for
            a true ReLU, which has window loss but no certified regret.
        rho: The probability that the activation passes.
        radius: The norm of the initial `w1`. It should be the optimizer's, as the default is for
            the optimizer's defaults: a start far from it stays in DnnAdam's `vhat` for ever.
        unit: The network's output is multiplied by this, and it learns as if the labels were
            divided by it. DnnGD is stable only for labels of about 1.
        loss: The loss of the network's output, in any form that `Linear` takes.
        num_classes: The number of classes, if the labels are classes.
        num_outputs: The number of outputs, for labels of the shape `(n, num_outputs)`.
        bias: Whether both layers have biases.

    >>> model = rr.Network(num_features=1, algorithm="dnn_gd", hidden=2, rho=0.5)
    >>> float(model({"w1": jnp.ones(2), "w2": jnp.ones((2, 1))}, jnp.array([3.0]), 1.0))
    2.0
    """

    num_features: int
    algorithm: str
    hidden: int = 8
    activation: str = "scalar"
    rho: float = 0.5
    radius: float | None = None
    unit: float = 1.0
    loss: str | losses.Loss | Callable[[jax.Array, jax.Array], jax.Array] = "squared"
    num_classes: int | None = None
    num_outputs: int | None = None
    bias: bool = False

    def __post_init__(self) -> None:
        errors.check_count("num_features", self.num_features)
        errors.check_count("hidden", self.hidden)
        errors.check_choice("algorithm", self.algorithm, _RADII)
        errors.check_choice("activation", self.activation, ACTIVATIONS)
        if isinstance(self.rho, int | float) and not 0 < self.rho <= 1:
            raise errors.InputError(f"rho must be above 0 and at most 1, not {self.rho}.")
        errors.check_number("unit", self.unit, positive=True)
        if self.radius is not None:
            errors.check_number("radius", self.radius, positive=True)
        if self._is_general and self.activation != "relu":
            raise errors.InputError(
                "The probabilistic ReLU is for one output, the squared loss and no biases. Pass "
                'activation="relu".'
            )

    @property
    def _head(self) -> linear.Linear:
        """A linear model with the same loss, which knows what that loss asks of the samples."""
        return linear.Linear(self.loss, self.num_features, self.num_classes, 0.0, self.num_outputs)

    @property
    def _is_general(self) -> bool:
        """Whether it goes beyond the paper's one output, squared loss and lack of biases."""
        has_outputs = bool(self.num_classes or self.num_outputs)
        return not isinstance(self.score_loss, losses.Squared) or self.bias or has_outputs

    @property
    def score_loss(self) -> losses.Loss:
        return self._head.score_loss

    @property
    def classifies(self) -> bool:
        return self._head.classifies

    def init(self, key: jax.Array) -> _Params:
        outer_key, inner_key = jax.random.split(key)
        radius = _RADII[self.algorithm] if self.radius is None else self.radius
        num_scores, _ = self._head.shape
        output_shape = (num_scores,) if num_scores > 1 else ()
        w1 = jax.random.normal(outer_key, (*output_shape, self.hidden))
        w2 = jax.random.normal(inner_key, (self.hidden, self.num_features))
        gain = _HE_SCALE if self._is_general else _SMALL_SCALE
        w2_scale = gain / (radius * self.num_features**0.5)
        params = {"w1": radius * num_scores**0.5 * w1 / jnp.linalg.norm(w1), "w2": w2_scale * w2}
        if self.bias:
            params["b1"] = jnp.zeros(output_shape)
            params["b2"] = jnp.zeros(self.hidden)
        return params

    def __call__(self, params: _Params, features: jax.Array, label: jax.Array) -> jax.Array:
        if self._is_general:
            return self.score_loss.value(self._scores(params, features), jnp.asarray(label))
        return jnp.square(self._predict(params, features) - label) / 2

    def draw(self, key: jax.Array) -> jax.Array | None:
        """Draws two independent masks of the units that pass. A true ReLU needs none."""
        if self.activation == "relu":
            return None
        units = self.hidden if self.activation == "per_unit" else 1
        return jax.random.bernoulli(key, self.rho, (2, units))

    def _surrogate(
        self, varied: _Params, params: _Params, sample: base.Sample
    ) -> tuple[jax.Array, base.Evaluation]:
        features = sample.features
        if self._is_general:
            # The loss's own slope, since at a tie of the hinge JAX would choose another.
            scores = self._scores(params, features)
            result = self._head.evaluate_scores(scores, sample.label, None)
            surrogate = jnp.sum(result.gradient * self._scores(varied, features)) / self.unit**2
            return surrogate, result._replace(gradient=None, aux=self._aux(scores))
        surrogate = self._paper_surrogate(varied, params, sample)
        loss = self(params, features, sample.label)
        prediction = self._predict(params, features)
        return surrogate, base.Evaluation(loss, prediction, None, self._aux(prediction[None]))

    def _paper_surrogate(self, varied: _Params, params: _Params, sample: base.Sample) -> jax.Array:
        """Computes what the paper's algorithms differentiate, for labels divided by `unit`."""
        if sample.noise is None:
            return self(varied, sample.features, sample.label) / self.unit**2

        def residual(weights: _Params, mask: jax.Array) -> jax.Array:
            outputs = weights["w1"] * numerics.product(weights["w2"], sample.features)
            return jnp.where(mask, outputs, 0).sum() - sample.label / self.unit

        masks = sample.noise
        if self.algorithm == "dnn_gd":
            return residual(varied, masks[0]) * residual(varied, masks[1]) / 2
        # Not stop_gradient, which would also hide r1 from a derivative of the whole run.
        return residual(params, masks[0]) * residual(varied, masks[1])

    def _aux(self, scores: jax.Array) -> jax.Array | None:
        """Returns a sample's `aux`, which only the model from `with_scores` has."""
        return None

    def with_scores(self) -> "Network":
        return _ScoringNetwork(**vars(self))

    def checked(self, chunk: object) -> chunks.Chunk:
        return self._head.checked(chunk)

    def check_shapes(self, features: jax.Array, labels: jax.Array) -> None:
        self._head.check_shapes(features, labels)

    @property
    def loss_name(self) -> str:
        if self.activation == "relu":
            return self.score_loss.describe()
        return "expected squared"

    def comparator(self) -> base.Comparator | None:
        if self.activation == "relu":
            return None
        self._check_loss_is_that_of(Network)
        # The expected loss is least squares in `rho * unit * w2^T w1`.
        return base.Comparator(linear.Linear("squared", self.num_features), self.rho * self.unit)

    def export(self, params: _Params) -> tuple[serialise.Arrays, float | None]:
        # Scaling all but w1 scales the output, so that a reader needs no `unit`.
        weights = {}
        for name, values in params.items():
            factor = 1 if name == "w1" else self.unit
            weights[name] = np.asarray(values) * factor
        if self.activation == "relu":
            return weights, None
        return weights, self.rho

    def notes(self) -> list[str]:
        notes = []
        if self.unit != 1:
            notes.append(f"The networks predict in units of {self.unit:g} (model.unit).")
        if self.activation == "relu":
            notes.append(
                "The networks have a true ReLU, and so window loss but no certified regret."
            )
        return notes

    def _predict(self, params: _Params, features: jax.Array) -> jax.Array:
        """Computes the paper's network's output, in expectation over its draws."""
        shapes.check("w1", params["w1"], (None,))
        shapes.check("w2", params["w2"], (len(params["w1"]), self.num_features))
        inputs = numerics.product(params["w2"], features)
        if self.activation == "relu":
            activations = jax.nn.relu(inputs)
        else:
            activations = self.rho * inputs
        return self.unit * jnp.sum(params["w1"] * activations)

    def _scores(self, params: _Params, features: jax.Array) -> jax.Array:
        """Computes the scores of the general network, which has a true ReLU."""
        shapes.check("w2", params["w2"], (None, self.num_features))
        inputs = numerics.product(params["w2"], features) + params.get("b2", 0)
        w1 = jnp.atleast_2d(params["w1"])
        num_scores, _ = self._head.shape
        shapes.check("w1", w1, (num_scores, len(inputs)))
        scores = numerics.product(w1, jax.nn.relu(inputs)) + params.get("b1", 0)
        return self.unit * scores


@pytrees.register_traced("rho", "radius", "unit")
@dataclasses.dataclass(frozen=True)
class _ScoringNetwork(Network):
    """A network that also gives each sample's scores, as its `aux`."""

    def _aux(self, scores: jax.Array) -> jax.Array:
        return scores
