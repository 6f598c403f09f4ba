"""Completes a checkpoint of format 1 with what takes its data and runs: checksums and metrics."""

import dataclasses
import hashlib
from collections.abc import Sequence

import numpy as np

from rolling_regret._core import chunks, errors, serialise
from rolling_regret._core.codec import Json
from rolling_regret._core.serialise import Arrays
from rolling_regret.config.keys import Config
from rolling_regret.data import checksums
from rolling_regret.data.readers import inputs
from rolling_regret.data.source import Source
from rolling_regret.metrics.base import Scope
from rolling_regret.pipeline.scale import Scaler
from rolling_regret.workdir import summaries
from rolling_regret.workdir.migrate import format1, names

_READ_BYTES = 2**16


def complete(
    saved: summaries.Checkpoint, original: Json, source: Source, scopes: Sequence[Scope]
) -> summaries.Checkpoint:
    """Adds the row checksum, and the metrics' states as format 2 named them.

    Args:
        saved: The checkpoint, as far as it could be upgraded by itself.
        original: Its metadata, as it was stored.
        source: Its data.
        scopes: Its runs.
    """
    metadata, arrays = saved
    if not metadata.checksums:
        found = _find_checksums(original, arrays, source, scopes[0].config)
        metadata = dataclasses.replace(metadata, checksums=found)
    logged = sorted(run.index for scope in scopes for run in scope.runs if run.logged)
    for number, scope in enumerate(scopes):
        board = serialise.under(f"board{number}", arrays)
        states = _upgrade_board(board, scope) | _upgrade_others(arrays, scope, metadata, logged)
        arrays = arrays | serialise.to_arrays(states, f"metrics/{number}")
    return summaries.Checkpoint(metadata, arrays)


def _find_checksums(old: Json, arrays: Arrays, source: Source, config: Config) -> dict[int, int]:
    """Format 1 knew most data by its bytes. If those are the same, today's rows are taken."""
    digest, _, _ = old["content"].partition("/")
    if source.first_row:
        content = b"".join(chunks.dense(part).tobytes() for part in source.first_row.chunk)
        if hashlib.sha256(content).hexdigest() != digest:
            raise checksums.ChangedError(-1)
        return checksums.compute_marks([1], source.first_row)
    if not config.data.path:
        return {}
    _check_bytes(old, digest, source, config)

    seen = checksums.Checksums({})
    scaler = Scaler(config.data.scale or "none", source.schema.num_features, False)
    label_sum = 0.0
    is_first_release = old.get("reading", 1) == 1
    for batch in source.take(old["samples"]):
        seen = seen.update(batch)
        if is_first_release:
            scaler, _ = scaler.update(batch.features)
            label_sum += float(batch.labels.sum(dtype=float))
    if is_first_release and not _reads_alike(old, arrays, source, scaler, label_sum):
        raise errors.InputError(
            f"Release 0.1 began this workdir, and read other rows from {source.name} than "
            "are read now, so it cannot go on. Nothing was changed: its results and models still "
            "open. Use another --workdir."
        )
    return seen.marks


def _check_bytes(old: Json, digest: str, source: Source, config: Config) -> None:
    """Compares the files, as far as they had been written, with their stored digest."""
    from rolling_regret.data import formats  # Only now is Arrow loaded.

    assert config.data.path
    data_files = formats.drop_companions(inputs.find(config.data.path))
    if data_files[0].is_frame:
        return
    if config.data.labels:
        label_files = inputs.find(config.data.labels)
    else:
        companions = formats.BY_NAME[source.format].companions
        label_files = [inputs.Input(path) for file in data_files for path in companions(file.path)]
    every = data_files + label_files
    extents = (old.get("origin") or {}).get("extents", [])
    sizes = [extent["size"] for extent in extents] or [file.size for file in every]
    pairs = zip(every, sizes, strict=False)
    digests = [_hash_file(file, size) for file, size in pairs if not file.is_frame]
    if hashlib.sha256(b"".join(digests)).hexdigest() != digest:
        raise checksums.ChangedError(-1)


def _hash_file(file: inputs.Input, size: int) -> bytes:
    digest = hashlib.sha256()
    with inputs.explain_damage(file.name), open(file.path, "rb") as opened:
        while data := opened.read(min(_READ_BYTES, size - opened.tell())):
            digest.update(data)
    return digest.digest()


def _reads_alike(
    old: Json, arrays: Arrays, source: Source, scaler: Scaler, label_sum: float
) -> bool:
    """Goes by all that release 0.1 kept of its rows: their layout, scaling and labels' sum."""
    schema = source.schema
    layout = (schema.width, schema.names, schema.categories, schema.order), schema.classes
    counts = arrays["baselines/counts"]
    if schema.classes:
        total = counts @ np.arange(len(counts))
    else:
        total = arrays["baselines/total"].sum()
    return (
        old["content"].endswith(hashlib.sha256(repr(layout).encode()).hexdigest())
        and not schema.weighted
        and (scaler.position, scaler.missing) == (old["samples"], arrays["missing"])
        and np.allclose(scaler.statistics, arrays["scaling"], rtol=1e-9, atol=0)
        and bool(np.isclose(label_sum, total, rtol=1e-9))
    )


def _upgrade_board(board: Arrays, scope: Scope) -> Arrays:
    """Splits a scoreboard into metrics.

    Its series were the losses, the errors, the baselines' errors, the custom metrics, those
    negated, and last any weights.
    """
    runs = len(scope.runs)
    own_metrics = len(scope.aux)
    losses = np.arange(runs)[None]
    baselines = 2 * runs + np.arange(2 + bool(scope.period))[:, None]
    custom = baselines.max() + 1 + np.arange(runs * own_metrics).reshape(runs, own_metrics).T
    held = board.get("held.series", np.zeros((0, len(board["total"]))))
    spans = board.get("spans", np.full((len(board["total"]), 2), np.nan))

    shared = names.select(board, {"held.times": "buffer/held.times", "place": "buffer/place"})
    shared["weight"] = np.array(board["place"][0], np.float64)
    if scope.schema.weighted:
        shared["weight"] = np.array(board["total"][-1], np.float64)
        shared["buffer/held.weights"] = held[:, -1]

    def split(
        name: str, series: np.ndarray, size: int, negated: np.ndarray | None = None
    ) -> Arrays:
        both = np.array([series, series if negated is None else negated])
        highest, lowest = board["worst"][both] / size
        lowest = lowest if negated is None else -lowest
        lowest = np.where(board["start"][both[1]] < 0, np.inf, lowest)
        state = {
            "total": board["total"][series],
            "extreme": np.array([highest, lowest]),
            "start": board["start"][both],
            "span": spans[both],
            "buffer/held.values": held[:, series],
        }
        return serialise.to_arrays(shared | state, name)

    states = split("loss", losses, 1)
    states |= split("error", runs + losses, scope.window)
    states |= split("baselines", baselines, scope.window)
    states |= split("custom", custom, scope.window, custom + runs * own_metrics)
    if scope.regret:
        regret_names = {"regret": "regret/tracker", "held.times": "regret/times/held.times"}
        states |= names.select(board, regret_names)
        states["regret/times/place"] = board["place"] * ("held.times" in board)
        rows = len(board["regret/lower"]) or runs
        states["regret/span"] = board.get("regret_spans", np.full((rows, 2), np.nan))
    return states


def _upgrade_others(
    arrays: Arrays, scope: Scope, metadata: summaries.CheckpointMetadata, logged: list[int]
) -> Arrays:
    """Gives a scope its part of what all scopes shared."""
    states = names.select(arrays, {"baselines": "baselines/carry/0", "extremes": "bound"})
    states |= format1.upgrade_history(arrays, "baselines/carry/1")
    if "ranks" in arrays:
        states["auc"] = arrays["ranks"][[metadata.learners[run.index] for run in scope.runs]]
    for index, run in enumerate(run for run in scope.runs if run.logged):
        audit = f"audits/{logged.index(run.index)}"
        parts = {f"{audit}/audit": f"audit/{index}/0", f"{audit}/totals": f"audit/{index}/1"}
        states |= names.select(arrays, parts)
    return states
