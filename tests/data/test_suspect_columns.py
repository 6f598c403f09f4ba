"""Fill values, leaks, spellings and whole labels: each is read rightly, or named."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

import rolling_regret as rr
from rolling_regret.data import encode, fill_values, label_kinds, plausibility
from rolling_regret.data.columns import Column
from rolling_regret.data.readers import files, parsed_rows
from rolling_regret.data.words import Vocabulary, Words
from rolling_regret.workdir.migrate import format2_schema

ONE = {"learners": "ogd", "step_sizes": 0.3, "window": 200, "regret__enabled": False}
ROWS = 1600
RNG = np.random.default_rng(0)
NORMAL = RNG.normal(size=ROWS).round(3)
TENTH = RNG.random(ROWS) < 0.1
COMPOSED = "K\u00f6ln"
DECOMPOSED = "Ko\u0308ln"
FULL_WIDTH = "\uff2b\u00f6\uff4c\uff4e"


@pytest.fixture
def read(tmp_path):
    """Gives the schema, the features and the labels of a file with these columns."""

    def read(columns, **options):
        pd.DataFrame(columns).to_csv(tmp_path / "d.csv", index=False)
        source = files.open_files(parsed_rows.ReadOptions(path=str(tmp_path / "d.csv"), **options))
        (batch,) = source.batches_from(0)
        return source.schema, batch.features, batch.labels

    return read


def block_of(numbers, labels):
    columns = tuple(Column(f"c{index}") for index in range(numbers.shape[1]))
    return parsed_rows.ParsedRows(parsed_rows.Header("y", columns), numbers, labels)


@pytest.mark.parametrize(
    ("others", "fill"),
    [
        (NORMAL, -9999),
        (NORMAL + 50, 9999),
        (NORMAL + 50, -1),
        (NORMAL, 1e30),
        (NORMAL, -999.9),
        (NORMAL, -32768),
        (NORMAL > 0, -999),
        (np.where(np.arange(ROWS) == 7, 1e9, NORMAL), -9999),
        (np.abs(NORMAL) * 1000, -999),
    ],
)
def test_a_fill_value_is_missing_and_named(read, others, fill):
    schema, features, _ = read({"x": np.where(TENTH, fill, others), "y": NORMAL[::-1]})
    np.testing.assert_array_equal(features[:, 0], np.where(TENTH, np.nan, others))
    assert f"took {fill:g} in 'x' as missing" in " ".join(schema.notes)


def test_a_column_may_have_several_fill_values(read):
    values = np.where(TENTH, np.resize([-9999, -999, 9999], ROWS), NORMAL)
    _, features, _ = read({"x": values, "y": NORMAL[::-1]})
    np.testing.assert_array_equal(np.isnan(features[:, 0]), TENTH)


def test_real_values_are_left_alone(read):
    columns = {
        "flag": TENTH * 1000,
        "nines": TENTH * 9999,
        "sparse": TENTH * (5000 + 100 * NORMAL).round(),
        "zeros": ~TENTH * (5000 + NORMAL),
        "signs": np.sign(NORMAL.round()),
        "capped": np.minimum(np.exp(4 + 2 * NORMAL).round(), 999),
        "once": np.where(np.arange(ROWS) == 9, -9999, NORMAL),
    }
    schema, features, _ = read(columns | {"y": NORMAL[::-1]})
    np.testing.assert_array_equal(features, pd.DataFrame(columns))
    assert not schema.notes


@pytest.mark.parametrize(
    ("others", "value", "options"),
    [
        (NORMAL, 7777, {}),
        (np.resize([0, 19, 49], ROWS), 999, {}),
        (NORMAL, -9999, {"missing": ("NA",)}),
    ],
)
def test_a_doubtful_or_overruled_value_is_kept_and_named(read, others, value, options):
    values = np.where(TENTH, value, others)
    schema, features, _ = read({"x": values, "y": NORMAL[::-1]}, **options)
    np.testing.assert_array_equal(features[:, 0], values)
    assert f"took {value} in 'x' as real" in " ".join(schema.notes)


def test_the_sample_covers_a_long_stream_wherever_blocks_end():
    numbers = np.arange(100_000.0)[:, None]
    samples = []
    for size in (100_000, 777):
        sample = fill_values.NumberSample()
        for first in range(0, len(numbers), size):
            part = numbers[first : first + size]
            sample.update(block_of(part, part[:, 0]), first)
        samples.append(np.concatenate(sample.parts)[:, 0])
    np.testing.assert_array_equal(*samples)
    assert len(samples[0]) <= 2**14 and np.diff([0, *samples[0], 100_000]).max() < 20
    assert (samples[0] % 2).mean() == pytest.approx(0.5, abs=0.02)


def test_a_model_learns_past_a_fill_value_and_serves_it_as_a_gap(command):
    columns = {"x": np.where(TENTH, -9999, NORMAL), "y": 3 * NORMAL * ~TENTH + NORMAL[::-1]}
    pd.DataFrame(columns).to_csv("d.csv", index=False)
    command(data__path="d.csv", **ONE)
    assert "-9999" in command.said + command.err
    run = rr.load("out").best
    assert run.curve()["error"][-1] < 1.3  # The noise has a variance of 1, and the labels of 9.
    found = [*run.predict({"x": [-9999, None]}), run.live().predict_one({"x": -9999})]
    assert found == pytest.approx([run.params[0, -1]] * 3)


@pytest.mark.parametrize(("rows", "wrong"), [(40, 1), (2000, 1), (2000, 12)])
@pytest.mark.parametrize("place", [0, 5], ids=["summand", "label"])
@pytest.mark.parametrize("size", [1, 1e9])
def test_a_sum_is_named_in_spite_of_a_few_rows(rows, wrong, place, size):
    rng = np.random.default_rng(1)
    table = rng.integers(200, size=(rows, 6)).astype(float)
    table[:, 4] = table[:, 3]  # Useless columns may be collinear.
    table[:, 5] = table[:, 0] + table[:, 1]
    table[rng.choice(rows, wrong, replace=False), place] += np.geomspace(size, 1, wrong)
    leak = plausibility.find_leak(block_of(table[:, :5], table[:, 5]))
    assert f"from 'c0', 'c1' in all but {wrong} of the first {rows:,} rows" in leak


def test_a_recoded_label_is_named_in_spite_of_a_few_rows():
    labels = np.arange(ROWS) % 3.0
    numbers = np.column_stack([NORMAL, 10 - labels])
    numbers[[5, 6], 1] = 10, 77
    assert "from 'c1' in all but 2 of" in plausibility.find_leak(block_of(numbers, labels))


def test_a_good_feature_is_no_leak():
    rare = (np.arange(ROWS) % 60 == 0) * 1.0
    for feature, labels in [
        (NORMAL, NORMAL + 1e-3 * NORMAL[::-1]),
        (NORMAL, NORMAL + TENTH * NORMAL[::-1]),
        (NORMAL, rare * NORMAL[::-1]),
        (np.zeros(ROWS), rare),
        ((NORMAL > 0) ^ TENTH, NORMAL > 0),
    ]:
        assert plausibility.find_leak(block_of(feature[:, None] * 1.0, labels * 1.0)) is None


def test_spellings_are_one_category_and_one_class_but_cases_are_named(read):
    cities = [COMPOSED, DECOMPOSED, FULL_WIDTH, "Leeds", "leeds", "York", "YORK"]
    schema, features, labels = read({"city": cities, "y": [*cities[:3], *"aaaa"]})
    assert schema.categories["city"] == [COMPOSED, "Leeds", "YORK", "York", "leeds"]
    assert features[:, 0].tolist() == [1, 1, 1, 0, 0, 0, 0]
    assert (schema.classes, labels.tolist()) == ((COMPOSED, "a"), [0, 0, 0, 1, 1, 1, 1])
    assert "both 'YORK' and 'York', both 'Leeds' and 'leeds'" in " ".join(schema.notes)
    encoder = encode.Encoder(schema)
    assert encoder.row(encode.Cells(np.zeros(0), {"city": FULL_WIDTH})) == ({0: 1.0}, 0)

    hashed = dataclasses.replace(schema, columns=(Column("city", "hashed", "word"),))
    hashed = dataclasses.replace(hashed, derived=dataclasses.replace(schema.derived, hash_bits=18))
    rows = [encode.Encoder(hashed).row(encode.Cells(np.zeros(0), {"city": x})) for x in cities[:2]]
    assert rows[0] != rows[1]


def test_spellings_are_one_series_unless_a_stored_run_kept_them_apart():
    words = {"city": Words(np.arange(3), [COMPOSED, DECOMPOSED, FULL_WIDTH])}
    assert len(set(encode.identify_series(words, ["city"]))) == 1
    exact = format2_schema.upgrade({"width": 0, "series": ["city"]})["exact_series"]
    assert len(set(encode.identify_series(words, ["city"], exact))) == 3
    for stored in ([COMPOSED, DECOMPOSED], [DECOMPOSED, COMPOSED]):
        assert list(map(Vocabulary(stored).find, stored)) == [0, 1]
        assert Words(np.arange(2), stored).recode(stored).tolist() == [0, 1]


@pytest.mark.parametrize(("last", "kind"), [(2, "classes"), (50, "classes"), (51, "quantities")])
def test_whole_labels_get_a_note_either_way(last, kind):
    are_classes, note = label_kinds.are_classes("y", dict.fromkeys(range(1, last + 1), 40))
    assert are_classes == (kind == "classes")
    assert f"from 1 to {last} in 'y' were taken as {kind}" in note
