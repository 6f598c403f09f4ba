"""`Predictor`: a run as it was saved, which predicts raw rows and needs no code to do so."""

import dataclasses
import functools
import pathlib

import numpy as np

from rolling_regret._core import errors, serialise
from rolling_regret._core.pytrees import PyTree
from rolling_regret.data.readers import batching
from rolling_regret.data.schema import Schema, class_labels
from rolling_regret.models import base as models
from rolling_regret.pipeline import links, scale
from rolling_regret.pipeline import state as pipeline_state
from rolling_regret.pipeline.history import History
from rolling_regret.pipeline.label_queue import LabelQueue
from rolling_regret.pipeline.learner import FixedWeights, Scorer
from rolling_regret.pipeline.spec import RunSpec
from rolling_regret.pipeline.state import Learner, PipelineState
from rolling_regret.serving.row_encoder import RowEncoder
from rolling_regret.workdir import files, migrate


@dataclasses.dataclass(frozen=True)
class Predictor:
    """A run's pipeline and its state, with weights that no longer learn.

    Attributes:
        spec: What the pipeline is built from.
        state: Its state, without the rows that only learning needs.
        link: What turns scores into predictions.
        has_probabilities: Whether the softmax of the scores gives the classes' probabilities.
        awaits_labels: Whether the run's checkpoint has labels that a later row's time makes due.
    """

    spec: RunSpec
    state: PipelineState[FixedWeights]
    link: links.Link | None
    has_probabilities: bool
    awaits_labels: bool

    @staticmethod
    def of(
        spec: RunSpec, state: PipelineState[Learner], model: models.Model, params: PyTree
    ) -> "Predictor":
        """Takes what predictions need from a run's state and weights."""
        fixed = PipelineState(
            position=state.position,
            scaler=dataclasses.replace(state.scaler, block=None),
            history=state.history if spec.pipeline.features.all_lags else History(),
            target=state.target,
            queue=LabelQueue(state.queue.width),
            learner=FixedWeights(*model.export(params)),
        )
        goes_by_time = isinstance(spec.config.data.label_delay, str) or spec.schema.together
        awaits_labels = goes_by_time and state.queue.size > 0
        return Predictor(spec, fixed, links.link_of(model), model.has_probabilities, awaits_labels)

    def save(self, path: pathlib.Path, widest: int) -> None:
        """Writes one safetensors file, with no permission beyond the mode `widest`."""
        content = {
            "pipeline": self.spec.to_json(),
            "rho": self.state.learner.rho,
            "link": self.link,
            "has_probabilities": self.has_probabilities,
            "awaits_labels": self.awaits_labels,
        }
        weights = serialise.to_arrays(self.state.learner.weights, "weights")
        files.write_arrays(path, content, weights | pipeline_state.to_arrays(self.state), widest)

    @staticmethod
    def load(workdir: pathlib.Path, run: int) -> "Predictor":
        """Opens the model file of one of a workdir's runs."""
        path = files.model_path(workdir, run)
        with files.reading(path):
            content, arrays = migrate.read_model(path, run)
            spec = RunSpec.from_json(content["pipeline"])
        weights = FixedWeights(serialise.under("weights", arrays), content["rho"])
        state = pipeline_state.from_arrays(arrays, spec.pipeline.init(weights))
        return Predictor(
            spec, state, content["link"], content["has_probabilities"], content["awaits_labels"]
        )

    @property
    def params(self) -> PyTree:
        """The weights. A user's pytree comes back as nested dicts, by its leaves' paths."""
        weights = self.state.learner.weights
        if self.link != "no scores":
            return weights.get("w", weights)
        tree: dict[str, PyTree] = {}
        for name, values in weights.items():
            *folders, leaf = name.split("/")
            node = tree
            for folder in folders:
                node = node.setdefault(folder, {})
            node[leaf] = values
        return tree.get("", tree)

    def scores(self, rows: object, state: PipelineState[Scorer]) -> tuple[np.ndarray, list[str]]:
        """Computes the `(n, classes or outputs)` scores of raw rows, and warnings of their cells.

        Args:
            rows: The rows that come next.
            state: This predictor's own, or the same run's with its waiting labels.
        """
        if self.link == "no scores":
            raise errors.InputError(
                "This run's model is a config file's own, and code is never stored. Apply that "
                "model to the run's params."
            )
        encoded = self._encoder.encode_batch(rows, joins_stream=False)
        _, _, scores = self.spec.pipeline.predict(state, encoded.batch)
        doubts = []
        if encoded.unknown:
            doubts.append(f"{batching.UNKNOWN.capitalize()}, taken as none: {encoded.unknown:,}.")
        clipped = state.scaler.count_out_of_range(encoded.batch.features)
        if clipped:
            doubts.append(f"{scale.OUT_OF_RANGE.capitalize()}: {clipped:,}.")
        return scores, doubts

    @functools.cached_property
    def _encoder(self) -> RowEncoder:
        return RowEncoder(self.spec)


def predict_from_scores(scores: np.ndarray, schema: Schema, link: links.Link | None) -> np.ndarray:
    """Gives the class or the number that each row of scores stands for."""
    if schema.classes:
        return class_labels(schema.classes)[scores.argmax(axis=1)]
    return links.predict_numbers(scores, link)
