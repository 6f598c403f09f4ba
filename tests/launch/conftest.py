import json

import pytest
from absl.testing import flagsaver

from rolling_regret.launch import main
from rolling_regret.report import page
from tests import reference


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command in this process, and gives the summary. Figures only on request."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments, workdir="out", status=0, draw=False, **settings):
        keys = [f"--config.{key.replace('__', '.')}={value}" for key, value in settings.items()]
        with (
            flagsaver.flagsaver(),
            monkeypatch.context() as patch,
            pytest.raises(SystemExit) as end,
        ):
            if not draw:
                patch.setattr(page, "write", lambda results: None)
            main.main(["rolling-regret", f"--workdir={workdir}", *keys, *arguments])
        command.out, command.err = capsys.readouterr()
        assert (end.value.code or 0) == status, command.err
        if status:
            return command.err.splitlines()[-1]
        return json.loads(
            (tmp_path / workdir / "summary.json").read_text(), parse_constant=pytest.fail
        )

    return command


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
