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
    """The constants of a problem and a learner that the bounds depend on.

    Attributes:
        window: N, the number of samples in a window.
        num_weights: d.
        diameter: D, the side of the box: twice its radius.
        gradient_bound: G, a bound on every entry of every gradient in the whole history.
        l2: H, the losses' strong convexity.
        b1: ConvgAdam's decay of the gradient's average.
        b2: ConvgAdam's decay of the squared gradient's average.
        memory: ConvgAdam's `memory`, in steps. None never forgets.

    >>> rr.theory.Setting(window=100, num_weights=3, diameter=2.0, gradient_bound=1.0).b1
    0.8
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
    """One condition of a theorem.

    Attributes:
        statement: The condition with its numbers filled in, such as "H = 0.01 > 0".
        holds: Whether it is true.
    """

    statement: str
    holds: bool


def ogd_bound(setting: Setting, step_size: float) -> float:
    """Bounds the regret of online gradient descent in any window: B1, from Theorem 1.

        regret <= d D^2 / (2 eta) + eta N d G^2 / 2

    Args:
        setting: Gives N, d, D and G.
        step_size: eta.
    """
    errors.check_number("step_size", step_size, positive=True)
    distance_term = setting.num_weights * setting.diameter**2 / (2 * step_size)
    gradient_term = step_size * setting.window * setting.num_weights * setting.gradient_bound**2 / 2
    return distance_term + gradient_term


def convg_adam_paper_bound(setting: Setting, step_size: float) -> float:
    """Bounds ConvgAdam's regret in any window: B2, from the proof of Theorem 2.

        regret <= d / 2 * ((D^2 G / eta + eta N M) / (1 - b1) + N D^2 U)
        M = b1 G^2 + (1 - b1) G / (sqrt(1 - b2) (1 - b1 / sqrt(b2)))
        U = max(0, b1 / (eta (1 - b1)) - H)

    It is infinite with a memory, or if `b1 >= sqrt(b2)`.

    Args:
        setting: Gives N, d, D, G, H, b1 and b2.
        step_size: eta.
    """
    errors.check_number("step_size", step_size, positive=True)
    b1 = setting.b1
    b2 = setting.b2
    if b1 >= math.sqrt(b2) or setting.memory is not None:
        return math.inf
    g = setting.gradient_bound
    m = b1 * g**2 + (1 - b1) * g / (math.sqrt(1 - b2) * (1 - b1 / math.sqrt(b2)))
    u = max(0, b1 / (step_size * (1 - b1)) - setting.l2)
    distance_term = setting.diameter**2 * g / step_size
    gradient_term = step_size * setting.window * m
    curvature_term = setting.window * setting.diameter**2 * u
    return setting.num_weights / 2 * ((distance_term + gradient_term) / (1 - b1) + curvature_term)


def convg_adam_bound(setting: Setting, step_size: float) -> float:
    """Bounds ConvgAdam's regret in any window: B3, which needs only convexity.

        regret <= d G (J D^2 / (2 eta) + eta N K (1 + b1) / (2 (1 - b1)) + 2 D b1 / (1 - b1))

    Here `|m| <= K sqrt(vhat)`, and J is the number of the memory's blocks that a window can touch,
    or 1 without a memory. The bound is infinite if there is no such K.

    Args:
        setting: Gives N, d, D, G, b1, b2 and the memory.
        step_size: eta.
    """
    errors.check_number("step_size", step_size, positive=True)
    b1 = setting.b1
    b2 = setting.b2
    if b1 >= b2 and (setting.memory is None or b1 == b2):
        k = 1.0
    elif b1**2 < b2:
        k = (1 - b1) / math.sqrt((1 - b2) * (1 - b1**2 / b2))
    else:
        return math.inf
    blocks = 1
    if setting.memory is not None:
        blocks += math.ceil((setting.window - 1) / setting.memory)
    distance_term = blocks * setting.diameter**2 / (2 * step_size)
    gradient_term = step_size * setting.window * k * (1 + b1) / 2
    momentum_term = (gradient_term + 2 * setting.diameter * b1) / (1 - b1)
    return setting.num_weights * setting.gradient_bound * (distance_term + momentum_term)


def fixed_share_bound(window: int, num_experts: int, loss_range: float) -> float:
    """Bounds how much more `rr.fixed_share` can lose than its best expert in any window: B4.

        regret <= (8 + 6 / L) (sqrt(N L / 24) + 2) S,   L = ln(K N)

    The loss must be convex.

    Args:
        window: N, the number of samples in a window.
        num_experts: K.
        loss_range: S. On no sample of the whole history may two experts' losses differ by more.
    """
    errors.check_count("window", window, least=2)
    errors.check_count("num_experts", num_experts)
    errors.check_number("loss_range", loss_range)
    log = math.log(num_experts * window)
    max_gap = (math.sqrt(window * log / 24) + 2) * loss_range
    return mixture_bound(window, num_experts, max_gap)


def mixture_bound(window: int, num_experts: int, gap: float) -> float:
    """Bounds the same regret as `fixed_share_bound` from what a run has shown, far more tightly.

        regret <= (8 + 6 / L) gap,   L = ln(K N)

    Args:
        window: N, the number of samples in a window.
        num_experts: K.
        gap: The largest `gap` of the optimizer's state during the window, its two ends included.
    """
    errors.check_count("window", window, least=2)
    errors.check_count("num_experts", num_experts)
    errors.check_number("gap", gap)
    return (8 + 6 / math.log(num_experts * window)) * gap


def best_step_size(bound: Callable[[Setting, float], float], setting: Setting) -> float:
    """Finds the step size that minimises a bound. For B1 that is `eta = D / (G sqrt(N))`.

    Args:
        bound: `ogd_bound`, `convg_adam_paper_bound` or `convg_adam_bound`.
        setting: What the bound is for.

    >>> setting = rr.theory.Setting(window=100, num_weights=3, diameter=2.0, gradient_bound=1.0)
    >>> round(rr.theory.best_step_size(rr.theory.ogd_bound, setting), 4)
    0.2
    """
    from scipy import optimize

    at_unit_step = bound(setting, 1.0)
    if not 0 < at_unit_step < math.inf:
        raise errors.InputError(f"The bound is {at_unit_step} here, for every step size.")

    def log_bound(log_step: float) -> float:
        return math.log(bound(setting, math.exp(log_step)))

    result = optimize.minimize_scalar(log_bound, bounds=(-60, 60), options={"xatol": 1e-9})
    return math.exp(result.x)


def theorem_2_conditions(setting: Setting, step_size: float) -> list[Condition]:
    """Lists the conditions of ConvgAdam's theorem, and whether each holds.

        H > 0,   b1 < sqrt(b2),   b1 <= H eta / (1 + H eta)

    The paper's own experiments break the last. B3 needs none of them.

    Args:
        setting: Gives H, b1 and b2.
        step_size: eta.
    """
    b1 = setting.b1
    sqrt_b2 = math.sqrt(setting.b2)
    max_b1 = setting.l2 * step_size / (1 + setting.l2 * step_size)
    return [
        Condition(f"H = {setting.l2:g} > 0", setting.l2 > 0),
        Condition(f"b1 = {b1:g} < sqrt(b2) = {sqrt_b2:g}", b1 < sqrt_b2),
        Condition(f"b1 = {b1:g} <= H eta / (1 + H eta) = {max_b1:g}", b1 <= max_b1),
    ]


def theorem_3_conditions(*, xi: float, alpha: float, cosine: float) -> list[Condition]:
    """Lists the conditions of DnnGD's theorem, and whether each holds.

    The paper prints `alpha`, which is corrected here to `alpha^2`.

    Args:
        xi: The optimizer's `xi`, which sets the radius of `w1`.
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
    """Lists the conditions of DnnAdam's theorem, and whether each holds.

    They are corrected as in `theorem_3_conditions`. Even so, the printed proof has a gap at (49).

    Args:
        xi: The optimizer's `xi`, which sets the radius of `w1`.
        alpha: A bound on the Frobenius norm of `w2`.
        cosine: The least `|cos|` of the angle between a sample and the error in `w2^T w1`.
        gradient_bound: A bound on the entries of `w2`'s gradient.
        mu: The least non-zero entry of `w1`'s `vhat`.
        b11: The decay of the average of `w1`'s gradient.
        b12: The same for `w2`.
        b21: The decay of the average of `w1`'s squared gradient.
        b22: The same for `w2`.
        gamma1: The factor by which each step multiplies `b11`.
        gamma2: The same for `b12`.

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
    """Lists the conditions on `xi`: it is at least `size / cosine`, and `formula` names `size`."""
    min_xi = size / cosine if cosine > 0 else math.inf
    return [
        Condition(f"cos(eps) = {cosine:g} > 0", cosine > 0),
        Condition(f"xi = {xi:g} >= {formula} / cos(eps) = {min_xi:g}", xi >= min_xi),
    ]
