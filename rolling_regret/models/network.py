"""The paper's two-layer network, with its probabilistic ReLU or a true one."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from rolling_regret import losses
from rolling_regret._core import chunks, errors, numerics, pytrees, shapes
from rolling_regret.models import base, linear

ACTIVATIONS = ("scalar", "per_unit", "relu")
_HE = 2**0.5  # Of the hidden layer, the usual start for a ReLU. The theorems want a small one.
# The radius of w1 under each algorithm's default settings.
_RADII = {"dnn_gd": 1.5**0.5, "dnn_adam": (1.5 / (1 - 0.8)) ** 0.5}


@pytrees.traced("rho", "radius", "unit")
@dataclasses.dataclass(frozen=True)
class Network(base.Differentiated):
    """The network `w1 . sigma(w2 z)`, with weights `{"w1": (n,), "w2": (n, d)}`.

    The probabilistic ReLU passes its input with probability `rho`. With two independent draws and
    their residuals r1 and r2, the paper's loss is `r1 * r2 / 2` (equation 2). The model learns from
    such draws, but reports their expectation, `(rho * w1 . w2 z - y)^2 / 2` (Lemma 3).

    With a true ReLU it may also have biases, another loss, and k classes or outputs. Then `w1` is
    `(k, n)`, and the biases are `b1` for the output and `b2` for the hidden units.

    Attributes:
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
        loss: Of the network's output, as `Linear` takes it; likewise `num_classes` and
            `num_outputs`.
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
        if self._is_extended and self.activation != "relu":
            raise errors.InputError(
                "The probabilistic ReLU is for one output, the squared loss and no biases. Pass "
                'activation="relu".'
            )

    @property
    def _head(self) -> linear.Linear:
        """It knows the loss, and what that asks of the samples."""
        return linear.Linear(self.loss, self.num_features, self.num_classes, 0.0, self.num_outputs)

    @property
    def _is_extended(self) -> bool:
        many = self.num_classes or self.num_outputs
        return not isinstance(self.score_loss, losses.Squared) or self.bias or bool(many)

    @property
    def score_loss(self) -> losses.Loss:
        return self._head.score_loss

    @property
    def classifies(self) -> bool:
        return self._head.classifies

    def init(self, key: jax.Array) -> dict[str, jax.Array]:
        outer_key, inner_key = jax.random.split(key)
        radius = _RADII[self.algorithm] if self.radius is None else self.radius
        outputs = self._head.shape[0]
        rows = (outputs,) if outputs > 1 else ()
        w1 = jax.random.normal(outer_key, (*rows, self.hidden))
        w2 = jax.random.normal(inner_key, (self.hidden, self.num_features))
        scale = (_HE if self._is_extended else 0.1) / (radius * self.num_features**0.5)
        params = {"w1": radius * outputs**0.5 * w1 / jnp.linalg.norm(w1), "w2": scale * w2}
        return params | ({"b1": jnp.zeros(rows), "b2": jnp.zeros(self.hidden)} if self.bias else {})

    def __call__(self, params: Any, features: jax.Array, label: jax.Array) -> jax.Array:
        if self._is_extended:
            return self.score_loss.value(self._scores(params, features), jnp.asarray(label))
        return jnp.square(self._predict(params, features) - label) / 2

    def draw(self, key: jax.Array) -> jax.Array | None:
        if self.activation == "relu":
            return None
        units = self.hidden if self.activation == "per_unit" else 1
        return jax.random.bernoulli(key, self.rho, (2, units))

    def _traced(
        self, varied: Any, params: Any, sample: base.Sample
    ) -> tuple[jax.Array, base.Evaluation]:
        features, label, noise, _ = sample

        def residual(params: Any, mask: jax.Array) -> jax.Array:
            outputs = params["w1"] * numerics.product(params["w2"], features)
            return jnp.where(mask, outputs, 0).sum() - label / self.unit

        if self._is_extended:
            # The loss's own slope, since at a tie of the hinge JAX would choose another.
            scores = self._scores(params, features)
            loss, prediction, slope, *_ = self._head.evaluate_scores(scores, label, None)
            drawn = jnp.sum(slope * self._scores(varied, features)) / self.unit**2
            return drawn, base.Evaluation(loss, prediction, None, self._aux(scores))
        if noise is None:
            drawn = self(varied, features, label) / self.unit**2
        elif self.algorithm == "dnn_gd":
            drawn = residual(varied, noise[0]) * residual(varied, noise[1]) / 2
        else:  # Not stop_gradient, which would also hide r1 from a derivative of the whole run.
            drawn = residual(params, noise[0]) * residual(varied, noise[1])
        loss, prediction = self(params, features, label), self._predict(params, features)
        return drawn, base.Evaluation(loss, prediction, None, self._aux(prediction[None]))

    def _aux(self, scores: jax.Array) -> jax.Array | None:
        return None

    def with_scores(self) -> "Network":
        return _Scoring(**vars(self))

    def checked(self, chunk: Any) -> chunks.Chunk:
        return self._head.checked(chunk)

    def check_shapes(self, features: jax.Array, labels: jax.Array) -> None:
        self._head.check_shapes(features, labels)

    @property
    def loss_name(self) -> str:
        return self.score_loss.describe() if self.activation == "relu" else "expected squared"

    def comparator(self) -> base.Comparator | None:
        if self.activation == "relu":
            return None
        self._check_loss_is_that_of(Network)
        # The expected loss is least squares in `rho * unit * w2^T w1`.
        return base.Comparator(linear.Linear("squared", self.num_features), self.rho * self.unit)

    def export(self, params: Any) -> tuple[dict[str, np.ndarray], float | None]:
        weights = {x: np.asarray(params[x]) * (1 if x == "w1" else self.unit) for x in params}
        return weights, None if self.activation == "relu" else self.rho

    def notes(self) -> list[str]:
        unit = f"The networks predict in units of {self.unit:g} (model.unit)."
        relu = "The networks have a true ReLU, and so window loss but no certified regret."
        return [unit] * (self.unit != 1) + [relu] * (self.activation == "relu")

    def _predict(self, params: Any, features: jax.Array) -> jax.Array:
        shapes.check("w1", params["w1"], (None,))
        shapes.check("w2", params["w2"], (len(params["w1"]), self.num_features))
        inputs = numerics.product(params["w2"], features)
        passed = jax.nn.relu(inputs) if self.activation == "relu" else self.rho * inputs
        return self.unit * jnp.sum(params["w1"] * passed)

    def _scores(self, params: Any, features: jax.Array) -> jax.Array:
        shapes.check("w2", params["w2"], (None, self.num_features))
        inputs = numerics.product(params["w2"], features) + params.get("b2", 0)
        w1 = jnp.atleast_2d(params["w1"])
        shapes.check("w1", w1, (self._head.shape[0], len(inputs)))
        scores = numerics.product(w1, jax.nn.relu(inputs)) + params.get("b1", 0)
        return self.unit * scores


@pytrees.traced("rho", "radius", "unit")
@dataclasses.dataclass(frozen=True)
class _Scoring(Network):
    def _aux(self, scores: jax.Array) -> jax.Array:
        return scores
