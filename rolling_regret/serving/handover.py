"""Takes one run's whole learner out of its group's checkpoint."""

import numpy as np

from rolling_regret._core import errors, serialise
from rolling_regret.launch import group_setup, keys, plan, user_keys
from rolling_regret.results import codec, files, predictor, records, stored
from rolling_regret.serving import blueprint

_NO_SETTINGS = ("learners", "step_sizes")
# A `Live` state's names, by the checkpoint's.
_SHARED = {
    "scaling": "scaling",
    "scaling_block": "block",
    "history": "history",
    "training/position": "position",
    "training/waiting": "waiting/features",
    "training/labels": "waiting/labels",
    "training/waiting_weights": "waiting/weights",
}


def of(
    run: stored.StoredRun, model: predictor.Predictor
) -> tuple[blueprint.Blueprint, serialise.Arrays]:
    """What `Live` takes."""
    path = files.checkpoint_path(run.workdir, run.summary["group"])
    content, arrays = files.read_arrays(path)
    about = files.parsed(records.About, content, path)
    if about.identity is None or about.runs[run.index].status == "diverged":
        raise errors.InputError(f"Run {run.index} has diverged, so it cannot go on.")
    if "models()" in about.identity[run.index]:
        raise errors.InputError(
            f"Run {run.index} has a model of your own, whose predictions Live cannot know. To go "
            "on, run the command on more data, or give rr.Learner the run's params."
        )
    members = sorted(about.runs)
    runs = [_run(index, about.identity[index], about.runs[index].logged) for index in members]
    number = group_setup.learner_numbers(runs)[members.index(run.index)]
    state = {
        new + name.removeprefix(old): values
        for old, new in (_SHARED | {f"training/{number}": "learner"}).items()
        for name, values in arrays.items()
        if name == old or name.startswith((f"{old}/", f"{old}."))
    }
    identity = about.identity[run.index]
    return blueprint.Blueprint(
        learner=run.learner,
        step_size=run.step_size,
        settings=_settings(identity),
        columns=model.columns.to_json(),
        classes=model.classes,
        outputs=about.data.outputs,
        label_size=_label_size(about, model, state),
        spacing=about.data.spacing,
        own_code=bool({"learners()", "losses()"} & set(identity)),
    ), state


def _settings(identity: codec.Json) -> codec.Json:
    known = (x for x in identity if x in keys.KEYS or x.startswith(user_keys.PREFIX))
    return {key: identity[key] for key in known if key not in _NO_SETTINGS}


def _run(index: int, identity: codec.Json, logged: bool) -> plan.Run:
    settings = keys.defaults() | keys.parsed(_settings(identity))
    name, step = (identity[key] for key in _NO_SETTINGS)
    reads_config = plan.READS_CONFIG in identity
    return plan.Run(index, name, step, settings, {}, 0 if logged else None, {}, reads_config)


def _label_size(about: records.About, model: predictor.Predictor, state: serialise.Arrays) -> float:
    """Release 0.1 stored it only as the factor, a power of two, in a network's exported weights."""
    if about.origin:
        return about.origin.label_size
    if "w2" not in model.weights:
        return 1.0
    ratio = np.abs(model.weights["w2"]).sum() / np.abs(state["learner/params/w2"]).sum()
    return 2.0 ** round(np.log2(ratio))
