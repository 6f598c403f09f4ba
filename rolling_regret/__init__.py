"""Learning from streams that never end, judged by the certified regret of every window.

The public interface is what `__all__` lists here, in `evaluation`, in `streams` and in `theory`.
"""

from rolling_regret import evaluation, losses, streams, theory
from rolling_regret.domains import Ball, Box, Domain, L1Ball, Simplex
from rolling_regret.errors import InputError
from rolling_regret.evaluation.auditor import Auditor, audit
from rolling_regret.launch.keys import default_config
from rolling_regret.launch.launcher import run_config
from rolling_regret.losses import Loss
from rolling_regret.models.custom import Custom
from rolling_regret.models.linear import Linear
from rolling_regret.models.network import Network
from rolling_regret.opened import load
from rolling_regret.optimizers.adabound import adabound
from rolling_regret.optimizers.auto import auto
from rolling_regret.optimizers.convg_adam import ConvgAdamState, convg_adam, scale_by_convg_adam
from rolling_regret.optimizers.dnn import DnnAdamState, DnnGDState, dnn_adam, dnn_gd
from rolling_regret.optimizers.fixed_share import FixedShareState, fixed_share
from rolling_regret.optimizers.kalman import KalmanState, kalman
from rolling_regret.optimizers.ogd import OGDState, ogd
from rolling_regret.optimizers.self_tuning import SelfTuningState, self_tuning
from rolling_regret.regret.given_weights import comparator_regret
from rolling_regret.regret.optima import window_optima
from rolling_regret.regret.outcome import Regret
from rolling_regret.regret.tracker import RegretTracker, adaptive_regret, window_regret
from rolling_regret.regret.windows import window_sums
from rolling_regret.scan.learner import Learner, RunResult, run
from rolling_regret.scan.pure import init_state, scan_stream
from rolling_regret.scan.state import RunState
from rolling_regret.serving.live import Live

__all__ = [
    "Auditor",
    "Ball",
    "Box",
    "ConvgAdamState",
    "Custom",
    "DnnAdamState",
    "DnnGDState",
    "Domain",
    "FixedShareState",
    "InputError",
    "KalmanState",
    "L1Ball",
    "Learner",
    "Linear",
    "Live",
    "Loss",
    "Network",
    "OGDState",
    "Regret",
    "RegretTracker",
    "RunResult",
    "RunState",
    "SelfTuningState",
    "Simplex",
    "adabound",
    "adaptive_regret",
    "audit",
    "auto",
    "comparator_regret",
    "convg_adam",
    "default_config",
    "dnn_adam",
    "dnn_gd",
    "evaluation",
    "fixed_share",
    "init_state",
    "kalman",
    "load",
    "losses",
    "ogd",
    "run",
    "run_config",
    "scale_by_convg_adam",
    "scan_stream",
    "self_tuning",
    "streams",
    "theory",
    "window_optima",
    "window_regret",
    "window_sums",
]
