import pytest

from tests import reference


@pytest.fixture
def table(tmp_path):
    """A CSV file in the working folder, and its content."""
    features, labels = reference.random_data(0, 5000, 3, classes=3)
    rows = (
        ",".join(map(repr, [*row, y]))
        for row, y in zip(features.tolist(), labels.tolist(), strict=True)
    )
    (tmp_path / "data.csv").write_text("a,b,c,y\n" + "\n".join(rows) + "\n")
    return features, labels
