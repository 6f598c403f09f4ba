"""What the user says beats what a file declares, which beats a guess; and guesses are checked."""

import gzip
import io
import struct
import tarfile
import uuid

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from scipy import sparse

import rolling_regret as rr
from rolling_regret._core import chunks
from rolling_regret.config import keys
from rolling_regret.data.formats import text

ARFF = "@relation r\n@attribute a numeric\n"
TABLE = "a,y\n0.5,u\n1.5,v\n"


def rows(form, count=40):
    return "".join(form(i) + "\n" for i in range(count))


@pytest.fixture
def read(tmp_path):
    def read(content, name="data", **options):
        path = tmp_path / name
        if isinstance(content, dict):
            pq.write_table(pa.table(content), path)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        stream = rr.streams.read(path, **options)
        features, labels = stream.arrays()[:2]
        names = [stream.classes[x] for x in labels] if stream.classes else labels.tolist()
        return chunks.dense(features).tolist(), names, " ".join(stream.notes)

    return read


@pytest.mark.parametrize("spelt", [str, int])
def test_declared_categories_of_digits(read, spelt):
    zone = pa.array([spelt(i % 2) for i in range(210)]).dictionary_encode()
    label = pa.array([spelt(i % 70) for i in range(210)]).dictionary_encode()
    features, labels, _ = read({"zone": zone, "y": label})
    assert (features[:2], labels[69]) == ([[1, 0], [0, 1]], "69")
    assert read({"zone": zone, "y": label}, classify=False)[1][69] == 69


@pytest.mark.parametrize("form", ["csv", "parquet"])
@pytest.mark.parametrize("parts", [[slice(None)], [slice(2400), slice(2400, None)]])
def test_a_column_that_begins_empty(tmp_path, form, parts):
    """In one block, and in two: each file begins a new one."""
    code = [None] * 2500 + ["p", "q"]
    late = [None] * 2501 + ["2.5"]
    table = pa.table({"code": code, "late": late, "y": [0, 1] * 1251})
    write = pyarrow.csv.write_csv if form == "csv" else pq.write_table
    for number, part in enumerate(parts):
        write(table[part], tmp_path / f"part-{number}.{form}")
    features, _ = rr.streams.read(tmp_path).arrays()
    assert features[-3:].tolist() == [[0, 0, 0], [0, 1, 0], [2.5, 0, 1]]


def test_a_uuid_is_left_out(read):
    ids = pa.array([uuid.UUID(int=2**127 + i).bytes for i in range(2)], pa.uuid())
    features, _, notes = read({"id": ids, "a": [1, 2], "y": [0, 1]})
    assert features == [[1], [2]] and "Left out 'id'" in notes


def test_a_numeric_arff_target_is_a_quantity_unless_it_has_two_values(read):
    header = ARFF + "@attribute y numeric\n@data\n"
    assert read(header + "1,10\n2,20\n3,50\n")[1] == [10, 20, 50]
    assert read(header + "1,10\n2,20\n3,50\n", classify=True)[1] == ["10", "20", "50"]
    assert read(header + "1,0\n2,1\n")[1] == ["0", "1"]


def test_words_that_only_look_missing(read):
    content = "a,y\n" + "NA,NA\n2,EU\n3,AS\n" * 10
    features, labels, _ = read(content, classes=["NA", "EU", "AS"])
    assert (features[:2], labels[:2], len(labels)) == ([[0], [2]], ["NA", "EU"], 30)
    assert "10 of 30 rows have no label" in read(content.replace("NA,", "1,"))[2]
    assert read({"a": [1, 2, 3], "y": ["NA", None, "null"]})[1] == ["NA", "null"]
    assert read(ARFF + "@attribute y {'?',n}\n@data\n1,'?'\n2,?\n3,n\n")[1] == ["?", "n"]


def test_the_users_words_for_a_missing_value(read):
    found = read("a,b,y\n-,-999.0,NA\n1,2,EU\n3,4,-\n", missing=["-", -999])
    assert found[:2] == ([[0, 0], [1, 2]], ["NA", "EU"])
    assert read({"a": [-999, 1], "y": [0, 1]}, missing=[-999])[0] == [[0], [1]]


def test_a_category_that_was_asked_for_is_never_dropped(read):
    content = "id,a,y\n" + rows(lambda i: f"{i},0.5,{i % 2}")
    assert len(read(content, categorical=[0])[0][0]) == 41
    content = "id,a,y\n" + rows(lambda i: f"{i},0.5,{i % 2}", 10_001)
    with pytest.raises(rr.InputError, match="'id' has more than 10,000 values"):
        read(content, categorical=["id"])


@pytest.mark.parametrize(
    ("typed", "items"),
    [
        ("mass (kg)", ("mass (kg)",)),
        ("(a) b,c [m]", ("(a) b", "c [m]")),
        ("[mass (kg), size (w,h)]", ("mass (kg)", "size (w,h)")),
        ("('a, b', \"c\",)", ("a, b", "c")),
        ("driver's age,owner's age,5'", ("driver's age", "owner's age", "5'")),
        ("()", ()),
    ],
)
def test_a_list_keeps_its_items_own_brackets(typed, items):
    assert keys.Config.of({"data.ignore": typed}).data.ignore == items


@pytest.mark.parametrize("name", ["data.csv", "data"])
@pytest.mark.parametrize("time", ["2021-03-04 09:", "3/4/2021 9:"])
def test_a_table_that_ends_in_a_time(read, name, time):
    content = "a,y,at\n" + rows(lambda i: f"{i}.5,{'uv'[i % 2]},{time}{i:02}")
    features, labels, _ = read(content, name, target="y")
    assert (len(features), features[1], labels[:2]) == (40, [1.5], ["u", "v"])


@pytest.mark.parametrize("name", ["data.csv", "data.txt"])
@pytest.mark.parametrize("note", ["aspect 16:9", " 2:1", "x"])
def test_a_table_that_ends_in_a_ratio(read, name, note):
    content = "a,y,note\n" + rows(lambda i: f"{i}.5,{'uv'[i % 2]},{note if i else 'won 3:1'}")
    assert read(content, name, target="y", ignore=["note"])[:2] == (
        [[i + 0.5] for i in range(40)],
        ["u", "v"] * 20,
    )


@pytest.mark.parametrize("times", [" 09:{:02}", "\t10:{:02}", " 9:{:02} 17:30"])
def test_times_between_spaces_are_no_pairs(read, times):
    with pytest.raises(rr.InputError, match=r"no features.*'1': a date"):
        read(rows(lambda i: f"{i % 2}{times.format(i)}"), target=0)
    assert read("1 1:25\n0 1:37\n")[0] == [[25], [37]]


@pytest.mark.parametrize("name", ["for.svm/data", "data.svm.csv"])
def test_a_table_with_svm_in_its_path(read, tmp_path, name):
    (tmp_path / "for.svm").mkdir()
    assert read(TABLE, name)[:2] == ([[0.5], [1.5]], ["u", "v"])


def test_a_header_that_is_one_name_short(read):
    features, _, notes = read("a,y\nfirst,0.5,u\nsecond,1.5,v\n")
    assert features == [[0.5], [1.5]] and "'a' is the second column" in notes
    with pytest.raises(rr.InputError, match="line 1 names 3 columns, but the rows have 4"):
        read("age,name,y\n" + rows(lambda i: f"{20 + i % 9},Last, First,{i % 2}"))


def test_libsvm_under_the_name_of_a_table(read):
    assert read("1 1:0.5\n0 2:1\n", "data.csv")[0] == [[0.5, 0], [0, 1]]


def test_libsvm_with_counts_above_or_amounts_beside_its_labels(read):
    assert read("2 3 4\n0,3 0:1\n1 2:5\n", target=3)[:2] == ([[1, 0, 0], [0, 0, 5]], ["1", "0"])
    _, labels, notes = read("1;10.0 1:1\n2;10.0 1:2\n1;50.0 1:3\n")
    assert labels == ["1", "2", "1"] and "semicolon" in notes


def saved(save, value):
    sink = io.BytesIO()
    save(sink, value)
    return sink.getvalue()


def tar(sink, content):
    with tarfile.open(fileobj=sink, mode="w:gz") as archive:
        member = tarfile.TarInfo("data.csv")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))


REFUSED = {
    "Vowpal Wabbit": rows(lambda i: f"{i % 2} |n 1:{i}.5 4:1"),
    "Vowpal Wabbit's": rows(lambda i: f"-1 2.0 'tag| price:{i}.5 age:1"),
    "40 classes in 40 rows": "a,y\n" + rows(lambda i: f"{i % 3},user{i}"),
    "line 4 has a stray quote.*line 32": "a,b,y\n"
    + rows(lambda i: f"{i},{'x' if i % 28 != 2 else chr(34)},0"),
    "line 7 has a stray quote.*line 63": "a,b,y\r\r\n"
    + rows(lambda i: f"{i},{'x' if i % 28 != 2 else chr(34)},0\r\r"),
    "Matrix Market": "%%MatrixMarket matrix coordinate real general\n2 2 2\n1 1 0.5\n2 2 1.5\n",
    "Git LFS pointer": "version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n",
    "tar archive": saved(tar, TABLE.encode()),
    r"\.npy file": saved(np.save, np.eye(3)),
    "scipy.sparse.save_npz": saved(sparse.save_npz, sparse.csr_array(np.eye(3))),
    "line 5 has the byte 0xe9.*data.encoding": (TABLE + "2,é\n").encode() + b"3,\xe9\n",
    "line 1 is longer than the limit of 16 MB": gzip.compress(b"1," * 10**7, 1),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_is_refused_with_its_true_cause(read, cause):
    with pytest.raises(rr.InputError, match=cause):
        read(REFUSED[cause])


@pytest.mark.parametrize("piece", [50, 2**20])
def test_quotes_between_tabs_that_open_no_cell(read, monkeypatch, piece):
    monkeypatch.setattr(text, "PIECE_BYTES", piece)
    titles = {3: '"Heroes', 25: '7" disc', 30: '"two\nlines"', 37: '"Heroes'}
    content = "a\ttitle\ty\n" + rows(lambda i: f"{i}\t{titles.get(i, 'x')}\t{i % 2}")
    assert [row[0] for row in read(content)[0]] == list(range(40))


@pytest.mark.parametrize(
    "encoding", ["utf-8", "cp1252", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
)
@pytest.mark.parametrize("piece", [61, 62, 63, 2**20])
def test_letters_that_come_after_much_ascii(read, monkeypatch, encoding, piece):
    monkeypatch.setattr(text, "PIECE_BYTES", piece)
    content = "a,y\n" + "1,u\n" * 200 + "2,€é\n3,§±¶\n" * 20
    assert set(read(content.encode(encoding))[1]) == {"u", "€é", "§±¶"}


def test_an_encoding_that_the_user_names(read):
    assert read("a,y\n1,東京\n2,大阪\n".encode("sjis"), encoding="sjis")[1] == ["東京", "大阪"]
    with pytest.raises(rr.InputError, match=r"data\.encoding cannot be 'ansi2'"):
        read(TABLE, encoding="ansi2")
    with pytest.raises(rr.InputError, match=r"data\.encoding"):
        read(TABLE, encoding="utf-16")


@pytest.mark.parametrize(
    "form", ["2020-01-{:02}", "1/{}/2020", "{:02}.01.2020 10:00", "Jan {}, 2020"]
)
def test_dates_that_run_backwards(read, form):
    for days, warned in ((range(28, 0, -1), True), (range(1, 29), False)):
        content = "day,a,y\n" + "".join(f'"{form.format(i)}",0.5,{i % 2}\n' for i in days)
        assert ("backwards" in read(content)[2]) == warned


def test_an_unnamed_index_that_runs_backwards(read):
    content = ",a,y\n" + rows(lambda i: f"{2020 - i}-01-01,0.5,{i % 2}")
    assert "the index runs from newest" in read(content)[2]


def test_a_label_that_counts_the_rows(read):
    assert "label 'n' only counts" in read("a,n\n" + rows(lambda i: f"{i % 3},{i}", 99))[2]


@pytest.mark.parametrize("codes", [("10.1.0.7", "172.16.0.2"), ("3.1.12", "4.0.10")])
def test_addresses_and_versions_are_categories(read, codes):
    content = "code,y\n" + rows(lambda i: f"{codes[i % 2]},{i % 2}")
    assert read(content)[0][:2] == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    "content",
    [
        TABLE.replace("\n", ";\n"),
        TABLE.replace("a,", "FEA1,"),
        pa.compress(TABLE.encode(), "zstd", asbytes=True),
        ARFF + "@attribute y {u v}\n@data\n0.5 'u'\n1.5\tv\n",
        ARFF + "@attribute y\n  {u,\n v}\n@data\n0.5,u\n1.5,v\n",
        ARFF + "@attribute y {u,v}\n@data\n0.5,u,{2}\n{0 1.5, 1 v}, {0.5}\n",
    ],
)
def test_reads_as_the_plain_table(read, content):
    assert read(content)[:2] == ([[0.5], [1.5]], ["u", "v"])


def test_escapes_in_arff(read):
    content = ARFF + "@attribute y string\n@data\n1,'a\\tb'\n2,'a\\\\tb'\n"
    assert read(content)[1] == ["a\tb", "a\\tb"]


@pytest.mark.parametrize("skip", [2, 3])
def test_three_header_rows(read, skip):
    content = "Price,Close,Low\nTicker,X,X\nDate,,\n2020-01-01,1.5,1\n2020-01-02,2.5,2\n"
    assert read(content, target="Close", skip_rows=skip)[:2] == ([[1], [2]], [1.5, 2.5])


def test_lines_above_the_header_or_the_pairs(read):
    assert read("x,z\n7,8\n" + TABLE, skip_rows=2, target="y")[0] == [[0.5], [1.5]]
    assert read("made today\n1 1:2\n0 1:3\n", skip_rows=1)[0] == [[2], [3]]


@pytest.mark.parametrize("features", ["1 2\n3 4\n5 6\n", "a,b\n1,2\n3,4\n5,6\n"])
def test_labels_from_a_second_file(read, tmp_path, features):
    path = tmp_path / "labels"
    for content, expected in [
        ("1\n0\n1\n", ["1", "0", "1"]),
        ("y\n0.5\n1.5\n2.5\n", [0.5, 1.5, 2.5]),
        ("not ok\nok\nnot ok\n", ["not ok", "ok", "not ok"]),
    ]:
        path.write_text(content)
        assert read(features, labels=path)[:2] == ([[1, 2], [3, 4], [5, 6]], expected)
    for content, cause in [("1\n0\n", "2 labels, and"), ("1\n0\n1\n0\n", "4 labels for 3 rows")]:
        path.write_text(content)
        with pytest.raises(rr.InputError, match=cause):
            read(features, labels=path)


def test_idx_labels_beside_patterns_or_by_name(read, tmp_path):
    labels = tmp_path / "big-labels-idx1-ubyte"
    labels.write_bytes(struct.pack(">II", 0x801, 2) + bytes([7, 9]))
    images = struct.pack(">4I", 0x803, 2, 1, 1) + bytes([3, 4])
    assert read(images, "big-patterns-idx3-ubyte")[:2] == ([[3], [4]], ["7", "9"])
    assert read(images, labels=labels)[1] == ["7", "9"]


def test_a_folder_as_spark_leaves_it(tmp_path):
    table = pa.table({"a": [1, 2], "y": [0, 1]})
    for number, part in enumerate([table[:0], table, table]):
        pq.write_table(part, tmp_path / f"part-{number}.parquet")
    for name in ("_SUCCESS", ".part-0.parquet.crc"):
        (tmp_path / name).write_text("x")
    assert rr.streams.read(tmp_path).length == 4


def test_folders_names_are_columns_but_a_glob_must_ask(tmp_path):
    for name in ("kind=a%20b", "kind=c"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "0.csv").write_text(TABLE)
    assert rr.streams.read(tmp_path).classes == ("a b", "c")
    assert rr.streams.read(tmp_path / "*/*.csv").classes == ("u", "v")
    assert rr.streams.read(tmp_path / "*/*.csv", target="kind").classes == ("a b", "c")
