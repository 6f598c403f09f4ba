"""Other tools' learners, to be timed, and the text files that they read.

Each learner is prepared as a function that runs over the data and returns its error rate.
"""

import ctypes
import pathlib
import subprocess
import sys
from collections.abc import Callable, Hashable
from typing import TypeAlias

import numpy as np
from scipy import sparse

import rolling_regret as rr
from experiments import common
from rolling_regret._core import chunks

Peer: TypeAlias = Callable[[], float]

_DIGITS = 10
_VOWPAL_PROGRAM = """
import sys, vowpalwabbit
workspace = vowpalwabbit.Workspace(arg_list=sys.argv[1:])
workspace.run_parser()
print(workspace.get_sum_loss() / workspace.get_weighted_examples())
workspace.finish()
"""


def write_digits(path: pathlib.Path, rows: int) -> None:
    """Writes digits in MNIST's LIBSVM form: whole numbers from 0 to 255, and indices from 1."""
    from sklearn import datasets

    pixels, labels = rr.streams.generate("digits").take(rows).arrays()
    levels = np.rint(255 * pixels).astype(int)
    datasets.dump_svmlight_file(levels, labels, str(path), zero_based=False)


def write_vowpal(path: pathlib.Path, data: common.Data) -> None:
    """Writes samples in Vowpal Wabbit's text format, whose classes count from 1."""
    features, labels = data
    rows = sparse.csr_array(features)
    with path.open("w") as file:
        for index, label in enumerate(labels):
            entries = slice(rows.indptr[index], rows.indptr[index + 1])
            pairs = zip(rows.indices[entries].tolist(), rows.data[entries].tolist(), strict=True)
            text = " ".join(f"{column}:{value:.4g}" for column, value in pairs)
            file.write(f"{label + 1} | {text}\n")


def vowpal_arguments(path: pathlib.Path, classes: int, *options: str) -> list[str]:
    """Returns Vowpal Wabbit's arguments for learning a file one class against all."""
    return ["--quiet", "--oaa", str(classes), "--data", str(path), *options]


def prepare_vowpal(arguments: list[str]) -> Peer:
    """Prepares Vowpal Wabbit's own driver, in this process. Its error is progressive."""
    import vowpalwabbit

    def run() -> float:
        workspace = vowpalwabbit.Workspace(arg_list=arguments)
        workspace.run_parser()
        error = workspace.get_sum_loss() / workspace.get_weighted_examples()
        workspace.finish()
        return error

    return run


def run_vowpal_process(arguments: list[str]) -> float:
    """Runs Vowpal Wabbit in a new process, and returns its progressive error."""
    call = [sys.executable, "-c", _VOWPAL_PROGRAM, *arguments]
    return float(subprocess.run(call, capture_output=True, check=True).stdout)


def prepare_scikit_learn(data: common.Data) -> Peer:
    """Prepares one pass of `SGDClassifier`. Its error is the final weights', on 200 rows."""
    from sklearn import linear_model

    features, labels = data

    def run() -> float:
        learner = linear_model.SGDClassifier(
            penalty=None, learning_rate="constant", eta0=0.003, shuffle=False, fit_intercept=False
        )
        learner.partial_fit(features, labels, classes=np.arange(_DIGITS))
        return 1 - learner.score(features[:200], labels[:200])

    return run


def prepare_river(data: common.Data) -> Peer:
    """Prepares River's softmax regression with AMSGrad. Its error is progressive."""
    from river import linear_model, optim

    features, labels = data
    rows: list[dict[Hashable, float]] = [
        {column: value for column, value in enumerate(row) if value} for row in features.tolist()
    ]

    def run() -> float:
        learner = linear_model.SoftmaxRegression(optim.AMSGrad(0.003))
        mistakes = 0
        for row, label in zip(rows, labels.tolist(), strict=True):
            if learner.predict_one(row) != label:
                mistakes += 1
            learner.learn_one(row, label)
        return mistakes / len(rows)

    return run


def _pointer_to(array: np.ndarray) -> ctypes.c_void_p:
    return array.ctypes.data_as(ctypes.c_void_p)


def prepare_c_loop(
    data: common.Data, step_size: float, folder: pathlib.Path, loss: str = "hinge", l2: float = 0.0
) -> Peer:
    """Compiles `convg_adam.c` into the folder. Its error is progressive."""
    source = pathlib.Path(__file__).with_name("convg_adam.c")
    library = folder / f"{loss}{l2}.so"
    options = ["-O3", "-march=native", "-ffast-math", "-shared", "-fPIC"]
    options += [f"-DLOGISTIC={int(loss == 'logistic')}", f"-DL2={l2}f"]
    subprocess.run(["cc", *options, source, "-o", library, "-lm"], check=True)
    compiled = ctypes.CDLL(str(library))
    features, labels = data
    features = np.ascontiguousarray(features, np.float32)
    labels = labels.astype(np.int32)
    count, width = features.shape

    def run() -> float:
        state = chunks.aligned_empty((4, _DIGITS, width), np.float32)  # w, m, v and vhat.
        state[:] = 0
        losses = np.zeros(count, np.float32)
        predictions = np.zeros_like(labels)
        inputs = map(_pointer_to, (features, labels))
        outputs = map(_pointer_to, (state, losses, predictions))
        compiled.run(*inputs, count, width, _DIGITS, ctypes.c_float(step_size), *outputs)
        return float(np.mean(predictions != labels))

    return run
