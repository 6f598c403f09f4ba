"""Random tables, written in each format and dialect, read back, and damaged."""

import bz2
import gzip
import io
import lzma
import struct
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rolling_regret as rr
from rolling_regret._core import chunks
from rolling_regret.data.formats import libsvm, text
from rolling_regret.data.readers import cache, shuffle


def random_table(rng, count=60):
    width = int(rng.integers(2, 7))
    features = rng.normal(size=(count, width)) * 10.0 ** rng.integers(-6, 7, width)
    features[1:] *= rng.random((count - 1, width)) < 0.7
    return features, np.append(rng.integers(0, 3, count - 3), [0, 1, 2])


def lines(rows, rng):
    end = rng.choice(["\n", "\r\n", "\r"])
    content = end.join(rows) + end * int(rng.integers(0, 3))
    return content.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "cp1252"]))


def as_csv(features, labels, rng):
    delimiter, quote = rng.choice(list(",;\t|")), rng.choice(["", '"'])
    mark = rng.choice([".", ","]) if delimiter != "," or quote else "."
    rows = [
        [*(repr(x).replace(".", mark) for x in row), y]
        for row, y in zip(features.tolist(), labels, strict=True)
    ]
    header = [[*(f"é{i}" for i in range(features.shape[1])), "y"]] * int(rng.integers(0, 2))
    return lines([delimiter.join(f"{quote}{x}{quote}" for x in row) for row in header + rows], rng)


def pairs(row, first, between):
    return [f"{index}{between}{x!r}" for index, x in enumerate(row.tolist(), first) if x]


def as_libsvm(features, labels, rng):
    first = int(rng.integers(0, 2))
    rows = zip(labels, (rng.permutation(pairs(row, first, ":")) for row in features), strict=True)
    return lines([" ".join([str(label), *entries]) for label, entries in rows], rng)


def as_yahoo(features, labels, rng):
    signs = ("1:-1", "11:1", "1:+1 3:-1")
    rows = zip(features, labels, strict=True)
    return lines([" ".join(pairs(row, 1, ":")) + f"\t{signs[label]}" for row, label in rows], rng)


def as_arff(features, labels, rng):
    width = features.shape[1]
    rows = ["@relation r", *(f"@attribute x{i} numeric" for i in range(width))]
    rows += ["@attribute y {0,1,2}", "@data"]
    for row, label in zip(features, labels, strict=True):
        sparse = "{" + ", ".join([*pairs(row, 0, " "), f"{width} {label}"]) + "}"
        rows.append(
            sparse if rng.random() < 0.5 else ",".join(map(repr, [*row.tolist(), int(label)]))
        )
    return lines(rows, rng)


def as_parquet(features, labels, rng):
    table, sink = (
        pa.table({f"x{i}": x for i, x in enumerate(features.T)} | {"y": labels}),
        io.BytesIO(),
    )
    pq.write_table(table, sink, row_group_size=int(rng.integers(5, 99)))
    return sink.getvalue()


def as_npz(features, labels, rng):
    sink, save = io.BytesIO(), rng.choice([np.savez, np.savez_compressed])
    save(sink, y=labels, X=np.asarray(features, order=rng.choice(["C", "F"])))
    return sink.getvalue()


def as_idx(features, labels, rng):
    return struct.pack(">I2I", 0x0E02, *features.shape) + features.astype(">f8").tobytes()


def zipped(content):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("folder/data", content)
        archive.writestr("__MACOSX/._data", "clutter")
    return sink.getvalue()


WRITERS = (as_csv, as_libsvm, as_yahoo, as_arff, as_parquet, as_npz, as_idx)
COMPRESSORS = (bytes, gzip.compress, bz2.compress, lzma.compress, zipped)


def written(writer, folder, rng, trial):
    features, labels = random_table(rng)
    content = writer(features, labels, rng)
    if writer not in (as_parquet, as_npz):
        content = COMPRESSORS[trial % 5](content)
    path = folder / "images-idx2"
    path.write_bytes(content)
    (folder / "labels-idx1").write_bytes(struct.pack(">II", 0x0801, 60) + bytes(labels.tolist()))
    return path, {"target": 1} if writer is as_yahoo else {}, features, labels


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("trials", [10, pytest.param(40, marks=pytest.mark.exhaustive)])
def test_round_trip(writer, trials, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    for trial in range(trials):
        monkeypatch.setattr(text, "PIECE_BYTES", int(rng.choice([301, 2**20])))
        path, options, features, labels = written(writer, tmp_path, rng, trial)
        found = rr.streams.read(path, **options).arrays()
        np.testing.assert_array_equal(found[0], features)
        np.testing.assert_array_equal(found[1], labels)


@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize("trials", [40, pytest.param(200, marks=pytest.mark.exhaustive)])
def test_damaged_bytes_give_a_message_or_finite_data(writer, trials, tmp_path):
    rng, refused = np.random.default_rng(1), 0
    for trial in range(trials):
        path, options, *_ = written(writer, tmp_path, rng, trial * (trial % 2))
        content = bytearray(path.read_bytes())
        for place in rng.integers(0, rng.choice([130, len(content)]), rng.integers(1, 4)):
            content[place : place + rng.integers(0, 3)] = (
                rng.bytes(1) if trial % 3 else b'"{,\n'[trial % 4 :][:1]
            )
        path.write_bytes(content[: rng.integers(len(content))] if trial % 7 == 0 else content)
        try:
            features, _ = rr.streams.read(path, **options).arrays()
            assert np.isfinite(chunks.dense(features)).all()
        except rr.InputError:
            refused += 1
    assert refused > 0.3 * trials


def test_pickled_arrays_are_refused(tmp_path):
    np.savez(tmp_path / "data.npz", X=np.ones((2, 2)), y=np.array([{}, {}]))
    with pytest.raises(rr.InputError, match="pickled objects are never loaded"):
        rr.streams.read(tmp_path / "data.npz")


def test_a_glob_is_one_stream_with_columns_matched_by_name(tmp_path):
    (tmp_path / "part-2.csv").write_text("a,b,y\n1,2,no\n")
    (tmp_path / "part-10.csv").write_text("Y;B;A\nyes;4,5;3\n")
    features, labels = rr.streams.read(tmp_path / "part-*").arrays()
    assert (features.tolist(), labels.tolist()) == ([[1, 2], [3, 4.5]], [0, 1])
    (tmp_path / "part-11.csv").write_text("a,c,y\n1,2,no\n")
    with pytest.raises(rr.InputError, match=r"part-11.*'b', 'c'"):
        rr.streams.read(tmp_path / "part-*")


def test_a_large_file_is_parsed_once_and_leaves_nothing_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "MIN_BYTES", 0)
    path, parsed, parse = tmp_path / "data.svm", [], libsvm.parse
    monkeypatch.setattr(libsvm, "parse", lambda *given: parsed.append(1) or parse(*given))
    path.write_text("a 1:1\nb 2:2\n" * 50)
    for room, parses_again in ((cache.MAX_BYTES, False), (0, True)):
        monkeypatch.setattr(cache, "MAX_BYTES", room)
        stream = rr.streams.read(path)
        parsed.clear()
        assert stream.arrays()[0].sum() == 150 and bool(parsed) == parses_again
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("width", [1, 5000])
def test_a_shuffle_on_disk_equals_the_one_in_memory(tmp_path, monkeypatch, width):
    path = tmp_path / "data.svm"
    path.write_text("".join(f"{i}.5 {width}:{i}\n" for i in range(3000)))

    def order(seed):
        features, labels = rr.streams.read(path, shuffle=True, seed=seed).arrays()
        np.testing.assert_array_equal(features.sum(axis=1) + 0.5, labels)
        return labels.astype(int).tolist()

    in_memory = order(0)
    assert sorted(in_memory) == list(range(3000)) and in_memory != order(1)
    assert abs(np.corrcoef(in_memory, range(3000))[0, 1]) < 0.1
    monkeypatch.setattr(shuffle, "PILE_BYTES", 500)
    assert order(0) == in_memory
