"""Forms that real files take, each with the right result or a message that names the cause."""

import gzip

import pytest

import rolling_regret as rr
from rolling_regret._core import chunks
from rolling_regret.data.formats import text
from rolling_regret.data.readers import parsed_rows

FEATURES, LABELS = [[0.5, 0, 2], [0, -1.25, 0], [3, 0, 0.125]], [1, 0, 1]
CSV = "a,b,c,y\n0.5,0,2,1\n0,-1.25,0,0\n3,0,0.125,1\n"
SVM = "1 1:0.5 3:2\n0 2:-1.25\n1 1:3 3:0.125\n"
ARFF = "@relation r\n@attribute a numeric\n@attribute 'b b' REAL\n@attribute c integer\n"
ARFF += "@attribute y {0,1}\n@data\n"
SAME = {
    "svm comments": "# top\n\n1 1:0.5 3:2 # note 4:4\n#\n0 2:-1.25#x\n\n1 1:3 3:0.125\n",
    "svm spacing": "1\t1:0.5   3:2 \r\n  0 2:-1.25\r\n1 1:3\t3:0.125",
    "svm qid": "1 qid:7 1:0.5 3:2\n0 qid:7 2:-1.25\n1 qid:8 1:3 3:0.125\n",
    "svm labels": "+1 1:0.5 3:2\n0 2:-1.25\n1.0 1:+3 3:1.25e-1\n",
    "svm order": "1 3:2 1:0.5\n0 2:-1.25\n1 3:0.125 1:3\n",
    "svm from zero": "1 0:0.5 2:2\n0 1:-1.25\n1 0:3 2:0.125\n",
    "svm missing": "1 1:0.5 2:nan 3:2\n0 1:? 2:-1.25 3:NA\n? 1:9\n2:9\n1 1:3 2: 3:0.125\n",
    "arff blank and trailing comma": ARFF + "\n0.5,0,2,1,\n0,-1.25,0,0,\n3,0,0.125,1,\n",
    "arff quotes": ARFF + "0.5, ?, 2, '1'\n% c\n'0',-1.25,0,\"0\" % c\n9,9,9,?\n3,0,0.125,1",
    "arff sparse": ARFF + "{0 0.5, 2 2, 3 1}\n{1 -1.25}\n{ 0 3,2 0.125,3 '1' }\n",
    "csv bom": CSV.encode("utf-8-sig"),
    "csv utf-16": CSV.encode("utf-16"),
    "csv utf-16 without bom": CSV.encode("utf-16-be"),
    "csv windows-1252": CSV.replace("a,", "é €,").encode("cp1252"),
    "csv decimal commas": CSV.replace(",", ";").replace(".", ","),
    "csv quoted decimal commas": 'a,b,c,y\n"0,5",0,2,1\n0,"-1,25",0,0\n3,0,"0,125",1\n',
    "csv titles": "Sales report\nMade on,Monday\n,,,\n\n" + CSV,
    "csv empty rows": CSV.replace("\n0,", "\n\n,,,\n  \n0,") + "\n\n",
    "csv padded": CSV.replace(",", " , "),
    "csv without header": CSV.split("\n", 1)[1],
    "csv numbered header": CSV.replace("a,b,c,y", "0,1,2,3"),
    "csv tabs": CSV.replace(",", "\t"),
    "csv spaces": CSV.replace(",", "   "),
    "csv carriage returns": CSV.replace("\n", "\r"),
    "csv trailing delimiter": CSV.replace("\n", ",\n"),
    "csv row index": ",a,b,c,y\n0,0.5,0,2,1\n1,0,-1.25,0,0\n2,3,0,0.125,1\n",
    "csv numbered header and index": ",0,1,2,3\n0,0.5,0,2,1\n1,0,-1.25,0,0\n2,3,0,0.125,1\n",
    "csv missing": "a,b,c,y\n0.5,,2,1\nNA,-1.25,nan,0\n7,7,7,\n3,?,0.125,1\n",
}
REFUSED = {
    "1 1:1\n0 2:1 5:1 2:3\n": "line 2: the index 2 occurs twice",
    "1 1:1\n\n0 4000000000:1\n": "line 3: the index 4000000000 is above the limit of 67,108,864",
    "1 1:1\n0 -2:1\n": "line 2: the index -2 is not a whole number",
    "1 1:1\n0 2:1 7\n": "line 2: '7' is not index:value",
    "1 1:1\n0 2:x\n": "line 2, index 2: 'x' is not a number",
    "1 1:1\n0 2:inf\n": "line 2, index 2 is infinite",
    "1 1:1\ncat 2:1\n0 1:1\n": "line 2, label: 'cat'",
    "1 1:1\n2,5 1:0.3\n": "line 2 has several labels.*data.target=2",
    "1:1 2:1\t1:1 2:-1\n": "data.target",
    CSV + "1,2,3\n": "line 5 has 3 values",
    CSV + "1,2,3,1,5\n": "line 5 has 5 values",
    CSV + '1,"2,3,1\n1,2,3,1\n': "line 5 opens a quote",
    CSV + "1,2,3,cat\n": "line 5, column 'y': 'cat'",
    CSV + "1,2\0,3,1\n": "line 5 has a zero byte",
    'a,y\n"1,234",0\n"2,345",1\n': "line 2, column 'a'.*data.decimal",
    "a;y\n1,5;0\n2,5;1\n3.25;1\n": "line 4, column 'a'.*decimal point",
    "a,y\n5%,0\n7%,1\n": "line 2, column 'a': '5%' is not a number. Write it without units",
    "a;y\n1.677;0\n828;1\n": "line 2, column 'a'.*the point may.*data.decimal",
    "a,y\n" + "".join(f"{i}.5,0\n-,1\n-,0\n" for i in range(60)): "line 3, column 'a': '-'",
    ARFF + "1,2,3,7\n": "line 7, column 'y': '7' is not one of its declared",
    ARFF + "{0 1, 0 2}\n": "line 7",
    ARFF + "1,2,1\n": "line 7 has 3 values for 4",
    "day,a,y\n2024-01-01,1,0\n2024-01-02,2,1\nTotal,3,1\n": "line 4: 'Total' marks a row",
    "": "is empty",
    "a,b,y\n": "no rows of data",
    ARFF: "no rows of data",
    "a,y\n1,7\n2,7\n": "only one class",
    '[{"a": 1, "y": 2}]\n': "JSON",
}


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        path = tmp_path / "data.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        stream = rr.streams.read(path, **options)
        features, labels = stream.arrays()
        return chunks.dense(features).tolist(), labels.tolist(), stream

    return read


@pytest.mark.parametrize("content", SAME.values(), ids=SAME)
def test_reads_as_the_clean_file(read, content):
    features, labels, stream = read(content)
    assert (features, labels, stream.classes) == (FEATURES, LABELS, ("0", "1"))


@pytest.mark.parametrize(("content", "cause"), REFUSED.items())
def test_is_refused_with_its_cause(read, content, cause):
    with pytest.raises(rr.InputError, match=cause) as raised:
        read(content)
    assert "data.txt" in str(raised.value)


def test_a_row_that_is_only_a_label(read):
    assert read("1\n0 2:1\n")[:2] == ([[0, 0], [0, 1]], [1, 0])


def test_an_index_zero_and_a_class_that_first_appear_on_the_last_line(read, monkeypatch):
    monkeypatch.setattr(text, "PIECE_BYTES", 64)
    features, labels, _ = read("1 1:5\n3 2:6\n" * 200 + "2 0:7\n", classify=True)
    assert (features[0], features[-1], labels[-3:]) == ([0, 5, 0], [7, 0, 0], [0, 2, 1])


def test_a_narrow_data_frame_with_its_default_names(read):
    assert read("0,1\n0.5,1.5\n2.0,3.5\n")[:2] == ([[0.5], [2]], [1.5, 3.5])


def test_many_whole_labels_are_numbers(read):
    assert read("a,y\n" + "".join(f"{i % 3},{i}\n" for i in range(11)))[2].classes is None


def test_a_folder_of_mixed_files_gets_a_glob_that_works(tmp_path):
    (tmp_path / "year=1").mkdir()
    for name in ("year=1/a.txt", "year=1/b.txt", "_SUCCESS", "README.md"):
        (tmp_path / name).write_text(CSV)
    with pytest.raises(rr.InputError, match="several kinds of file") as raised:
        rr.streams.read(tmp_path)
    assert rr.streams.read(str(raised.value).split("'")[-2]).length == 6


def test_a_category_named_total_gets_a_warning(read):
    assert "row of totals" in read("shop,a,y\nx,1,0\nx,2,1\nTOTAL,3,1\n")[2].notes[0]


def test_multilabel_rows(read):
    assert read("2,5 1:1\n25 1:2\n 1:3\n5 1:4\n", target=5)[1] == [1, 0, 0, 1]


def test_yahoo_user_targeting(read):
    features, labels, stream = read("1:1 3:2\t1:1 12:-1\n2:1\t2:+1\n\n1:4\t\n\t2:-1\n", target=2)
    assert features == [[1, 0, 2], [0, 1, 0], [4, 0, 0], [0, 0, 0]]
    assert [stream.classes[label] for label in labels] == ["0", "1", "0", "-1"]


def test_names_in_any_case_and_padding(read):
    assert read(CSV.replace("a,b", " A ,b"), target="B ", ignore=["a", "Y"])[0] == [
        [2],
        [0],
        [0.125],
    ]
    with pytest.raises(rr.InputError, match=r"no column 'yy'\. Did you mean 'y'"):
        read(CSV, target="yy")


def test_categories_are_encoded_and_dates_and_identifiers_left_out(read):
    colours = ("red", '"a,\n""b"', "")
    rows = (f"2024-01-{i + 1:02},u{i},{colours[i % 3]},{i % 7},{i % 2}" for i in range(30))
    features, _, stream = read("day,user,colour,x,y\n" + "\n".join(rows))
    assert features[:3] == [[0, 0, 1], [1, 1, 0], [2, 0, 0]]
    assert [note.split(":")[0] for note in stream.notes] == [
        "Left out 'day'",
        "Left out 'user'",
        "One-hot encoded 'colour'",
    ]


def test_arff_keeps_commas_and_spaces_inside_quotes(read):
    header = "@RELATION r\n@attribute k {'a, b',' c'}\n@attribute y {no,'it\\'s'}\n@data\n"
    features, labels, stream = read(header + "'a, b', 'it\\'s'\n' c',no\n{1 no}\n")
    assert (features, labels, stream.classes) == (
        [[0, 1], [1, 0], [0, 1]],
        [0, 1, 1],
        ("it's", "no"),
    )


@pytest.mark.parametrize("cell", [pytest.param("inf", marks=pytest.mark.exhaustive), "oops"])
def test_a_bad_cell_on_row_900_000(read, cell):
    with pytest.raises(rr.InputError, match="line 900,001, column 'b'"):
        read("a,b,y\n" + "1,2,0\n3,4,1\n" * 449_999 + f"1,2,0\n5,{cell},1\n")


def test_values_that_look_alike_get_a_warning(read):
    notes = read("city,y\nK\u00f6ln,yes\nko\u0308ln,Yes.\nOslo,no\n")[2].notes
    assert [note.split()[1] for note in notes if "taken as different" in note] == ["'y'", "'city'"]


def test_a_truncated_gzip(read):
    with pytest.raises(rr.InputError, match="cut short"):
        read(gzip.compress((SVM * 99).encode())[:-9])


@pytest.mark.exhaustive
def test_the_stated_limits_are_above_real_use(read, tmp_path):
    (tmp_path / "wide.svm").write_text(f"0 {2**24}:1\n1{' ' * 2**26}1:1\n")
    assert rr.streams.read(tmp_path / "wide.svm", cache=False).num_features == 2**24
    assert (
        len(read("".join(f"{i} 1:1\n" for i in range(10_000)), classify=True)[2].classes) == 10_000
    )
    with pytest.raises(rr.InputError, match="more than 65,536 classes"):
        read("".join(f"{i} 1:1\n" for i in range(70_000)), classify=True)


def test_a_line_above_the_limit(read, monkeypatch):
    monkeypatch.setattr(parsed_rows, "LONGEST_LINE", 2**20)
    with pytest.raises(rr.InputError, match="line 2 is longer than the limit of 1 MB"):
        read("0 1:1\n1" + " " * 2**22)
