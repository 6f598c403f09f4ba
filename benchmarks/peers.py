"""Other tools' learners, each as a function that runs over the data and returns its error rate."""

import ctypes
import pathlib
import subprocess
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import sparse

from rolling_regret._core import chunks

Peer = Callable[[], float]

_VOWPAL = """
import sys, vowpalwabbit
workspace = vowpalwabbit.Workspace(arg_list=sys.argv[1:])
workspace.run_parser()
print(workspace.get_sum_loss() / workspace.get_weighted_examples())
workspace.finish()
"""


def write_vowpal(path: pathlib.Path, data: chunks.Chunk) -> None:
    features = sparse.csr_array(data[0])
    with path.open("w") as file:
        for row, label in enumerate(data[1]):
            part = slice(*features.indptr[row : row + 2])
            pairs = zip(features.indices[part].tolist(), features.data[part].tolist(), strict=True)
            file.write(f"{label + 1} | {' '.join(f'{i}:{x:.4g}' for i, x in pairs)}\n")


def vowpal_arguments(path: pathlib.Path, classes: int, *options: str) -> list[str]:
    return ["--quiet", "--oaa", str(classes), "--data", str(path), *options]


def vowpal(arguments: list[str]) -> Peer:
    """Vowpal Wabbit's own driver, in this process. Its error is progressive."""
    import vowpalwabbit

    def run() -> float:
        workspace = vowpalwabbit.Workspace(arg_list=arguments)
        workspace.run_parser()
        error = workspace.get_sum_loss() / workspace.get_weighted_examples()
        workspace.finish()
        return error

    return run


def vowpal_process(arguments: list[str]) -> float:
    done = subprocess.run(
        [sys.executable, "-c", _VOWPAL, *arguments], capture_output=True, check=True
    )
    return float(done.stdout)


def scikit_learn(data: chunks.Chunk) -> Peer:
    """One pass of `SGDClassifier`. Its error is that of the final weights, on the first rows."""
    from sklearn import linear_model

    def run() -> float:
        learner = linear_model.SGDClassifier(
            penalty=None, learning_rate="constant", eta0=0.003, shuffle=False, fit_intercept=False
        )
        learner.partial_fit(*data, classes=np.arange(10))
        return 1 - learner.score(data[0][:200], data[1][:200])

    return run


def river(data: chunks.Chunk) -> Peer:
    from river import linear_model, optim

    rows: list[dict[Any, float]] = [
        {j: x for j, x in enumerate(row) if x} for row in data[0].tolist()
    ]

    def run() -> float:
        learner, wrong = linear_model.SoftmaxRegression(optim.AMSGrad(0.003)), 0
        for row, label in zip(rows, data[1].tolist(), strict=True):
            wrong += learner.predict_one(row) != label
            learner.learn_one(row, label)
        return wrong / len(rows)

    return run


def c_loop(
    data: chunks.Chunk, step_size: float, folder: pathlib.Path, loss: str = "hinge", l2: float = 0.0
) -> Peer:
    """`convg_adam.c`."""
    source, library = pathlib.Path(__file__).with_name("convg_adam.c"), folder / f"{loss}{l2}.so"
    options = ["-O3", "-march=native", "-ffast-math", "-shared", "-fPIC"]
    options += [f"-DLOGISTIC={int(loss == 'logistic')}", f"-DL2={l2}f"]
    subprocess.run(["cc", *options, source, "-o", library, "-lm"], check=True)
    features, labels = np.ascontiguousarray(data[0], np.float32), data[1].astype(np.int32)
    compiled = ctypes.CDLL(str(library))

    def run() -> float:
        state = chunks.aligned_empty((4, 10, features.shape[1]), np.float32)
        state[:], losses, predictions = 0, np.zeros(len(labels), np.float32), np.zeros_like(labels)
        arrays = features, labels, state, losses, predictions
        pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in arrays]
        compiled.run(*pointers[:2], *features.shape, 10, ctypes.c_float(step_size), *pointers[2:])
        return float(np.mean(predictions != labels))

    return run
