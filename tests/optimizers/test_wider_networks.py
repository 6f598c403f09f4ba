"""DnnGD and DnnAdam beyond the paper: biases, several outputs, and other libraries' layers."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest
from flax import linen
from scipy import special

import rolling_regret as rr
from tests import reference

DATA = reference.random_data(0, 40, 5, classes=3)


def network(algorithm):
    return rr.Network(5, algorithm, 4, "relu", loss="logistic", num_classes=3, bias=True)


def expected_losses(algorithm, params, eta=0.05):
    """Works them out in NumPy, with the hidden bias as the weight of one more feature."""
    w = [params["w1"], params["b1"], np.column_stack([params["w2"], params["b2"]])]
    w = [np.float64(x) for x in w]
    adam = algorithm == "dnn_adam"
    losses = []
    m, v, vhat = ([0, 0, 0] for _ in range(3))
    for t, (z, y) in enumerate(zip(*DATA, strict=True)):
        hidden = np.maximum(w[2] @ np.append(z, 1), 0)
        scores = w[0] @ hidden + w[1]
        losses.append(special.logsumexp(scores) - scores[y])
        slope = special.softmax(scores) - np.eye(3)[y]
        g = [np.outer(slope, hidden), slope, np.outer(slope @ w[0] * (hidden > 0), np.append(z, 1))]
        if adam:
            for i in range(3):
                m[i] = 0.8 * 0.99**t * m[i] + (1 - 0.8 * 0.99**t) * g[i]
                v[i] = 0.81 * v[i] + 0.19 * g[i] ** 2
                vhat[i] = np.maximum(vhat[i], np.tile(v[i].max(0), (4, 1)) if i == 2 else v[i])
                g[i] = reference.ratio(m[i], vhat[i])
        w = [x - eta * step for x, step in zip(w, g, strict=True)]
        factor = np.linalg.norm(w[0]) / np.sqrt(3 * 1.5 / (0.2 if adam else 1))
        w = [w[0] / factor, w[1], w[2] * factor]
    return losses


@pytest.mark.parametrize("algorithm", ["dnn_gd", "dnn_adam"])
def test_biases_and_classes(algorithm):
    params = network(algorithm).init(jax.random.key(0))
    found = rr.run(getattr(rr, algorithm)(0.05), network(algorithm), DATA, params=params)
    np.testing.assert_allclose(found.losses, expected_losses(algorithm, params), rtol=1e-3)


def with_linen():
    net = linen.Sequential([linen.Dense(4), linen.relu, linen.Dense(3)])
    params = net.init(jax.random.key(0), np.zeros(5))
    hidden, output = (params["params"][f"layers_{x}"] for x in (0, 2))
    return (
        params,
        net.apply,
        (output["kernel"].T, output["bias"], hidden["kernel"].T, hidden["bias"]),
    )


def with_nnx():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # It can lag behind JAX.
    rngs = nnx.Rngs(0)
    hidden = nnx.Linear(5, 4, rngs=rngs)
    output = nnx.Linear(4, 3, rngs=rngs)
    graph, params = nnx.split(nnx.Sequential(hidden, nnx.relu, output))
    layers = output.kernel[...].T, output.bias[...], hidden.kernel[...].T, hidden.bias[...]
    return params, lambda params, z: nnx.merge(graph, params)(z), layers


def with_equinox():
    net = eqx.nn.MLP(5, 3, 4, depth=1, key=jax.random.key(0))
    params, rest = eqx.partition(net, eqx.is_array)
    hidden, output = net.layers
    layers = output.weight, output.bias, hidden.weight, hidden.bias
    return params, lambda params, z: eqx.combine(params, rest)(z), layers


@pytest.mark.parametrize("library", [with_linen, with_nnx, with_equinox])
def test_a_librarys_two_layers_are_trained_as_they_are(library):
    params, apply, layers = library()

    def loss(params, z, y):
        return optax.softmax_cross_entropy_with_integer_labels(apply(params, z), y)

    found = rr.run(rr.dnn_adam(0.05), loss, DATA, params=params)
    expected = expected_losses("dnn_adam", dict(zip(("w1", "b1", "w2", "b2"), layers, strict=True)))
    np.testing.assert_allclose(found.losses, expected, rtol=1e-3)
    # Equinox's weights can be called, and are no path for all that.
    fixed = [float(loss(params, z, y)) for z, y in zip(DATA[0][:3], DATA[1][:3], strict=True)]
    regret = rr.comparator_regret(found.losses, loss, DATA, params, window=1)
    np.testing.assert_allclose(regret.upper[:3], found.losses[:3] - fixed, atol=1e-5)


def test_what_the_paper_has_no_meaning_for_is_refused():
    with pytest.raises(rr.InputError, match='activation="relu"'):
        rr.Network(5, "dnn_gd", bias=True)
    with pytest.raises(rr.InputError, match="one output"):
        rr.init_state(rr.dnn_gd(0.1, domain=rr.Ball(1.0)), network("dnn_gd"))
    with pytest.raises(rr.InputError, match="partition"):
        rr.init_state(rr.ogd(0.1), lambda *_: 0.0, eqx.nn.MLP(5, 3, 4, 1, key=jax.random.key(0)))
