"""The built-in names that keys choose from, so that `--help` can list them without loading JAX.

A test holds each list equal to the table that defines its names.
"""

_NAMES = {
    "data.generator": """digits teacher heavy_tails prices targeting abrupt_regression
        abrupt_classes gradual_regression gradual_classes recurring_regression recurring_classes
        stationary_regression alternating flip cycle""",
    "data.format": "npz parquet idx jsonl arff yahoo libsvm svmlight csv tsv",
    "data.calendar": "hour weekday weekend day month",
    "data.scale": "none peak maxabs standard robust",
    "model.loss": "hinge logistic squared linear pinball huber poisson log_wealth",
    "model.activation": "scalar per_unit relu",
    "domain.kind": "none box ball simplex l1_ball",
    "learners": """ogd convg_adam self_tuning kalman auto ensemble dnn_gd dnn_adam ogd_diminishing
        convg_adam_diminishing hedge ons discounted_vaw ader sword saol adam amsgrad
        amsgrad_diminishing adagrad adabound""",
}
BY_KEY = {key: names.split() for key, names in _NAMES.items()}
