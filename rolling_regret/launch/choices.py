"""The names that config keys choose from.

The tables that give them meaning need JAX, and `--help` must not wait for that. A test holds each
list to its table.
"""

ACTIVATIONS = ("scalar", "per_unit", "relu")
CALENDAR = ("hour", "weekday", "weekend", "day", "month")
DOMAINS = ("box", "ball", "simplex", "l1_ball")
GENERATORS = (
    "digits",
    "teacher",
    "heavy_tails",
    "prices",
    "targeting",
    "abrupt_regression",
    "abrupt_classes",
    "gradual_regression",
    "gradual_classes",
    "recurring_regression",
    "recurring_classes",
    "alternating",
    "flip",
    "cycle",
)
LEARNERS = (
    "ogd",
    "convg_adam",
    "self_tuning",
    "kalman",
    "auto",
    "dnn_gd",
    "dnn_adam",
    "ogd_diminishing",
    "convg_adam_diminishing",
    "adam",
    "amsgrad",
    "amsgrad_diminishing",
    "adagrad",
    "adabound",
)
LOSSES = ("hinge", "logistic", "squared", "linear", "pinball", "huber", "poisson", "log_wealth")
SCALES = ("none", "maxabs", "standard", "robust")
HASH_BITS, MOST_HASH_BITS = 18, 26
