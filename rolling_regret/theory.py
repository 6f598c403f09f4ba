"""The paper's theorems as functions: regret bounds, their best step sizes, and their conditions.

The bounds hold for every window, and for every comparator in a box that also holds the learner.

>>> setting = rr.theory.Setting(window=100, num_weights=1, diameter=2.0, gradient_bound=1.0)
>>> step = rr.theory.best_step_size(rr.theory.ogd_bound, setting)
>>> round(step, 6), round(rr.theory.ogd_bound(setting, step), 6)
(0.2, 20.0)
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

from rolling_regret._core import errors

__all__ = [
    "Condition",
    "Setting",
    "best_step_size",
    "convg_adam_bound",
    "convg_adam_paper_bound",
    "fixed_share_bound",
    "ogd_bound",
    "theorem_2_conditions",
    "theorem_3_conditions",
    "theorem_4_conditions",
]


@dataclasses.dataclass(frozen=True)
class Setting:
    """What the bounds depend on.

    Attributes:
        window: N, the number of samples in a window.
        num_weights: d.
        diameter: D, the side of the box: twice its radius.
        gradient_bound: G, a bound on every entry of every gradient in the whole history.
        l2: H, the losses' strong convexity.
        b1: ConvgAdam's argument.
        b2: ConvgAdam's argument.
        memory: ConvgAdam's argument.
    """

    window: int
    num_weights: int
    diameter: float
    gradient_bound: float
    l2: float = 0.0
    b1: float = 0.8
    b2: float = 0.81
    memory: int | None = None

    def __post_init__(self) -> None:
        errors.check_count("window", self.window)
        errors.check_count("num_weights", self.num_weights)
        for name in ("diameter", "gradient_bound", "l2"):
            errors.check_number(name, getattr(self, name))
        for name in ("b1", "b2"):
            errors.check_number(name, getattr(self, name), below=1)
        if self.memory is not None:
            errors.check_count("memory", self.memory)


class Condition(NamedTuple):
    """One condition of a theorem, with the numbers filled in."""

    statement: str
    holds: bool


def ogd_bound(setting: Setting, step_size: float) -> float:
    """B1, from Theorem 1: `regret <= d D^2 / (2 eta) + eta N d G^2 / 2`."""
    n, d, side, g, eta = _symbols(setting, step_size)
    return d * side**2 / (2 * eta) + eta * n * d * g**2 / 2


def convg_adam_paper_bound(setting: Setting, step_size: float) -> float:
    """B2, from the proof of Theorem 2. It is infinite with a memory, or if `b1 >= sqrt(b2)`.

    regret <= d / 2 * ((D^2 G / eta + eta N M) / (1 - b1) + N D^2 U)
    M = b1 G^2 + (1 - b1) G / (sqrt(1 - b2) (1 - b1 / sqrt(b2)))
    U = max(0, b1 / (eta (1 - b1)) - H)
    """
    n, d, side, g, eta = _symbols(setting, step_size)
    b1, b2 = setting.b1, setting.b2
    if b1 >= math.sqrt(b2) or setting.memory is not None:
        return math.inf
    moving = b1 * g**2 + (1 - b1) * g / (math.sqrt(1 - b2) * (1 - b1 / math.sqrt(b2)))
    uncurved = n * side**2 * max(0, b1 / (eta * (1 - b1)) - setting.l2)
    return d / 2 * ((side**2 * g / eta + eta * n * moving) / (1 - b1) + uncurved)


def convg_adam_bound(setting: Setting, step_size: float) -> float:
    """B3, which needs only convexity, and also covers a memory.

    It is `d G (J D^2 / (2 eta) + eta N K (1 + b1) / (2 (1 - b1)) + 2 D b1 / (1 - b1))`, where
    `|m| <= K sqrt(vhat)`, and J is the number of the memory's blocks that a window can touch.
    """
    n, d, side, g, eta = _symbols(setting, step_size)
    b1, b2 = setting.b1, setting.b2
    if b1 >= b2 and (setting.memory is None or b1 == b2):
        ratio = 1.0
    elif b1**2 < b2:
        ratio = (1 - b1) / math.sqrt((1 - b2) * (1 - b1**2 / b2))
    else:
        return math.inf
    blocks = 1 if setting.memory is None else 1 + math.ceil((n - 1) / setting.memory)
    momentum = (eta * n * ratio * (1 + b1) / 2 + 2 * side * b1) / (1 - b1)
    return d * g * (blocks * side**2 / (2 * eta) + momentum)


def fixed_share_bound(window: int, num_experts: int, loss_range: float) -> float:
    """B4: how much more `rr.fixed_share` can lose than its best expert, in any one window.

    It is `(8 + 6 / L) (sqrt(N L / 24) + 2) S`, with `L = ln(K N)`. The loss must be convex, and on
    no sample of the whole history may two experts' losses differ by more than S, the `loss_range`.
    """
    errors.check_count("window", window, least=2)
    errors.check_count("num_experts", num_experts)
    errors.check_number("loss_range", loss_range)
    log = math.log(num_experts * window)
    return mixture_bound(window, num_experts, (math.sqrt(window * log / 24) + 2) * loss_range)


def mixture_bound(window: int, num_experts: int, gap: float) -> float:
    """The same from what a run has shown: `(8 + 6 / L) gap`, which is far tighter.

    `gap` is the largest `gap` of the optimizer's state during the window, its two ends included.
    """
    errors.check_count("window", window, least=2)
    errors.check_count("num_experts", num_experts)
    errors.check_number("gap", gap)
    return (8 + 6 / math.log(num_experts * window)) * gap


def best_step_size(bound: Callable[[Setting, float], float], setting: Setting) -> float:
    """The step size that minimises one of the bounds. For B1 that is `eta = D / (G sqrt(N))`."""
    from scipy import optimize

    if not 0 < bound(setting, 1.0) < math.inf:
        raise errors.InputError(f"The bound is {bound(setting, 1.0)} here, for every step size.")
    found = optimize.minimize_scalar(
        lambda log_step: math.log(bound(setting, math.exp(log_step))),
        bounds=(-60, 60),
        options={"xatol": 1e-9},
    )
    return math.exp(found.x)


def theorem_2_conditions(setting: Setting, step_size: float) -> list[Condition]:
    """ConvgAdam's conditions. The paper's own experiments break the last; B3 needs none.

    H > 0,   b1 < sqrt(b2),   b1 <= H eta / (1 + H eta)
    """
    b1, root, curved = setting.b1, math.sqrt(setting.b2), setting.l2 * step_size
    most = curved / (1 + curved)
    return [
        Condition(f"H = {setting.l2:g} > 0", setting.l2 > 0),
        Condition(f"b1 = {b1:g} < sqrt(b2) = {root:g}", b1 < root),
        Condition(f"b1 = {b1:g} <= H eta / (1 + H eta) = {most:g}", b1 <= most),
    ]


def theorem_3_conditions(*, xi: float, alpha: float, cosine: float) -> list[Condition]:
    """DnnGD's conditions, with the printed `alpha` corrected to `alpha^2`.

    Args:
        xi: The optimizer's argument.
        alpha: A bound on the Frobenius norm of `w2`.
        cosine: The least `|cos|` of the angle between a sample and the error in `w2^T w1`.

    >>> all(x.holds for x in rr.theory.theorem_3_conditions(xi=8, alpha=1, cosine=0.5))
    True
    """
    return _radius_conditions(xi, cosine, alpha**2, "alpha^2")


def theorem_4_conditions(
    *,
    xi: float,
    alpha: float,
    cosine: float,
    gradient_bound: float,
    mu: float,
    b11: float = 0.8,
    b12: float = 0.8,
    b21: float = 0.81,
    b22: float = 0.81,
    gamma1: float = 0.99,
    gamma2: float = 0.99,
) -> list[Condition]:
    """DnnAdam's conditions, corrected likewise. Even so, the printed proof has a gap at (49).

    `gradient_bound` bounds the entries of `w2`'s gradient, and `mu` is the least non-zero entry of
    `w1`'s `vhat`. The rest is as in `theorem_3_conditions` and `dnn_adam`.

    >>> given = {"xi": 1, "alpha": 1, "cosine": 0.5, "gradient_bound": 10, "mu": 0.01}
    >>> all(x.holds for x in rr.theory.theorem_4_conditions(**given))
    False
    """
    errors.check_number("mu", mu, positive=True)
    size = alpha**2 * gradient_bound / math.sqrt(mu)
    return [
        *_radius_conditions(xi, cosine, size, "alpha^2 G2 / sqrt(mu)"),
        Condition(f"b11 = {b11:g} < b21 = {b21:g}", b11 < b21),
        Condition(f"b12 = {b12:g} < b22 = {b22:g}", b12 < b22),
        Condition(f"0 < gamma1 = {gamma1:g} < 1", 0 < gamma1 < 1),
        Condition(f"0 < gamma2 = {gamma2:g} < 1", 0 < gamma2 < 1),
    ]


def _radius_conditions(xi: float, cosine: float, size: float, formula: str) -> list[Condition]:
    least = size / cosine if cosine > 0 else math.inf
    return [
        Condition(f"cos(eps) = {cosine:g} > 0", cosine > 0),
        Condition(f"xi = {xi:g} >= {formula} / cos(eps) = {least:g}", xi >= least),
    ]


def _symbols(setting: Setting, step_size: float) -> tuple[int, int, float, float, float]:
    errors.check_number("step_size", step_size, positive=True)
    return setting.window, setting.num_weights, setting.diameter, setting.gradient_bound, step_size
