from . import evaluation, losses, streams, theory
from ._core.errors import InputError
from .adversary.worst_case import WorstCase, worst_case
from .config.keys import default_config
from .domains import Ball, Box, Domain, L1Ball, Simplex
from .experiment.benchmark import benchmark
from .experiment.launcher import run_config
from .experiment.monitor_report import MonitorReport, monitor
from .experiment.results import load
from .losses import Loss
from .metrics.conformal import conformal
from .metrics.scores import Explanation
from .models.custom import Custom
from .models.linear import Linear
from .models.network import Network
from .models.stateful import Stateful
from .monitoring.auditor import Auditor, audit
from .optimizers.adabound import adabound
from .optimizers.auto import auto
from .optimizers.continual_backprop import continual_backprop
from .optimizers.convg_adam import ConvgAdamState, convg_adam, scale_by_convg_adam
from .optimizers.dnn import DnnAdamState, DnnGDState, dnn_adam, dnn_gd
from .optimizers.dynamic import ader, saol, sword
from .optimizers.ensemble import ensemble
from .optimizers.fixed_share import FixedShareState, fixed_share
from .optimizers.hedge import hedge
from .optimizers.kalman import KalmanState, kalman
from .optimizers.newton import discounted_vaw, ons
from .optimizers.ogd import OGDState, ogd
from .optimizers.self_tuning import SelfTuningState, self_tuning
from .regret.curve.certify import regret_curve
from .regret.curve.results import RegretCurve
from .regret.dynamic import dynamic_regret
from .regret.optima import window_optima
from .regret.results import Regret
from .regret.tracker import RegretTracker, adaptive_regret, comparator_regret, window_regret
from .regret.windows import window_sums
from .scan.learner import Learner, RunResult, run
from .scan.pure import init_state, scan_stream
from .scan.state import RunState
from .serving.live import Live

__all__ = [
    "Auditor",
    "Ball",
    "Box",
    "ConvgAdamState",
    "Custom",
    "DnnAdamState",
    "DnnGDState",
    "Domain",
    "Explanation",
    "FixedShareState",
    "InputError",
    "KalmanState",
    "L1Ball",
    "Learner",
    "Linear",
    "Live",
    "Loss",
    "MonitorReport",
    "Network",
    "OGDState",
    "Regret",
    "RegretCurve",
    "RegretTracker",
    "RunResult",
    "RunState",
    "SelfTuningState",
    "Simplex",
    "Stateful",
    "WorstCase",
    "adabound",
    "adaptive_regret",
    "ader",
    "audit",
    "auto",
    "benchmark",
    "comparator_regret",
    "conformal",
    "continual_backprop",
    "convg_adam",
    "default_config",
    "discounted_vaw",
    "dnn_adam",
    "dnn_gd",
    "dynamic_regret",
    "ensemble",
    "evaluation",
    "fixed_share",
    "hedge",
    "init_state",
    "kalman",
    "load",
    "losses",
    "monitor",
    "ogd",
    "ons",
    "regret_curve",
    "run",
    "run_config",
    "saol",
    "scale_by_convg_adam",
    "scan_stream",
    "self_tuning",
    "streams",
    "sword",
    "theory",
    "window_optima",
    "window_regret",
    "window_sums",
    "worst_case",
]
