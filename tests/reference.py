"""The paper's steps in float64 NumPy, and window optima from an independent solver."""

import numpy as np
from scipy import optimize, special


def loss_and_gradient(loss, weights, z, y, l2=0.0):
    scores = weights @ z
    if loss == "squared":
        value, slope = (scores[0] - y) ** 2 / 2, scores - y
    elif loss == "logistic":
        value = special.logsumexp(scores) - scores[y]
        slope = special.softmax(scores) - np.eye(len(scores))[y]
    else:
        margins = [(k != y) + scores[k] - scores[y] for k in range(len(scores))]
        value, slope = (
            max(margins),
            np.eye(len(scores))[np.argmax(margins)] - np.eye(len(scores))[y],
        )
    return value + l2 / 2 * np.sum(weights**2), np.outer(slope, z) + l2 * weights


def ratio(m, vhat):
    return np.divide(m, np.sqrt(vhat), out=np.zeros_like(m), where=vhat > 0)


class OGD:
    def __init__(self, eta):
        self.eta = eta

    def step(self, w, g):
        return w - self.eta * g


class ConvgAdam:
    def __init__(self, eta, b1=0.8, b2=0.81, memory=None):
        self.eta, self.b1, self.b2, self.memory = eta, b1, b2, memory
        self.m = self.v = self.vhat = 0.0
        self.history = []

    def step(self, w, g):
        self.m = self.b1 * self.m + (1 - self.b1) * g
        self.v = self.b2 * self.v + (1 - self.b2) * g * g
        self.vhat = np.maximum(self.vhat, self.v)
        if self.memory:
            since = max(len(self.history) // self.memory - 1, 0) * self.memory
            self.history.append(self.v)
            self.vhat = np.max(self.history[since:], axis=0)
        return w - self.eta * ratio(self.m, self.vhat)


def run(rule, loss, shape, features, labels, l2=0.0, delay=0):
    weights, losses = np.zeros(shape), []
    for t, sample in enumerate(zip(features, labels, strict=True)):
        losses.append(loss_and_gradient(loss, weights, *sample, l2)[0])
        if t >= delay:
            due = features[t - delay], labels[t - delay]
            weights = rule.step(weights, loss_and_gradient(loss, weights, *due, l2)[1])
    return np.array(losses), weights


def weighted_ball_projection(x, a, radius):
    if np.linalg.norm(x) <= radius:
        return x
    nu = optimize.brentq(lambda nu: np.linalg.norm(a * x / (a + nu)) - radius, 0, 1e12, xtol=1e-15)
    return a * x / (a + nu)


def sums(values, window):
    return np.array(
        [np.sum(values[p : p + window], axis=0) for p in range(len(values) - window + 1)]
    )


def optima(model, data, window, domain, starts=None):
    """Each window's optimum, by CVXPY."""
    import cvxpy as cp

    features, labels, counts = (*data, np.ones(len(data[1])))[:3]
    weights, results = cp.Variable(model.shape), []
    for start in range(len(labels) - window + 1) if starts is None else starts:
        rows = slice(start, start + window)
        total = counts[rows] @ _losses(cp, model, features[rows] @ weights.T, labels[rows])
        penalty = window * model.l2 / 2 * cp.sum_squares(weights) if model.l2 else 0
        problem = cp.Problem(cp.Minimize(total + penalty), _constraints(cp, domain, weights))
        try:
            results.append(problem.solve(cp.CLARABEL, canon_backend=cp.SCIPY_CANON_BACKEND))
        except cp.SolverError:  # It can stall on hundreds of exponential cones.
            results.append(problem.solve(cp.SCS, canon_backend=cp.SCIPY_CANON_BACKEND, eps=1e-9))
    return np.array(results)


def _constraints(cp, domain, weights):
    if domain is None:
        return []
    kind, flat = type(domain).__name__, cp.vec(weights, order="C")
    if kind == "Simplex":
        return [flat >= 0, cp.sum(flat) == domain.radius]
    if kind == "Positive":
        return [flat >= 0, flat <= domain.radius]
    return [cp.norm(flat, {"Box": "inf", "Ball": 2, "L1Ball": 1}[kind]) <= domain.radius]


def _losses(cp, model, scores, labels):
    loss = model.score_loss
    if model.num_classes:
        hot = np.eye(model.num_classes)[labels]
        hinge = loss.name == "hinge"
        top = cp.max(scores + 1 - hot, axis=1) if hinge else cp.log_sum_exp(scores, axis=1)
        return top - cp.sum(cp.multiply(scores, hot), axis=1)
    y = labels.reshape(scores.shape)
    each = {
        "squared": lambda: cp.square(y - scores) / 2,
        "linear": lambda: cp.multiply(y, scores),
        "pinball": lambda: cp.maximum(
            loss.quantile * (y - scores), (loss.quantile - 1) * (y - scores)
        ),
        "huber": lambda: cp.huber(y - scores, loss.delta) / 2,
        "poisson": lambda: cp.exp(scores) - cp.multiply(y, scores) + special.xlogy(y, y) - y,
        "log_wealth": lambda: -cp.log(scores),
        "tilted_softplus": lambda: cp.logistic(2 * (scores - y)) - (scores - y) - 2,
    }
    return cp.sum(each[loss.name](), axis=1)


def random_data(seed, count, width, classes=None, noise=1.0):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(count, width))
    scores = features @ rng.normal(size=(width, classes or 1))
    scores[count // 2 :] *= -1
    scores += noise * rng.normal(size=scores.shape)
    return features, scores.argmax(axis=1) if classes else scores[:, 0]
