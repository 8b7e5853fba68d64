"""The Next: line of a command works when it is pasted."""

import shlex
import shutil
from pathlib import Path

import pytest

from turtle_engine import Run

ELSEWHERE = ("--store", "my store")


@pytest.fixture(autouse=True)
def no_home(monkeypatch, tmp_path, private_home):
    monkeypatch.delenv("EMBEDSTORE_HOME")
    monkeypatch.setattr("platformdirs.user_data_dir", lambda _: str(tmp_path / "default"))


@pytest.fixture
def after(cli):
    """Runs a command, and gives the words of the one that it suggests."""

    def after(*words, status=0):
        outcome = cli(*words)
        assert outcome.status == status, outcome.err
        line = shlex.split(outcome.out.splitlines()[-1])
        assert line[:2] == ["Next:", "embedstore"]
        return line[2:]

    return after


def test_suggestions_stay_on_the_store(cli, after, photos, tiny_vit):
    shutil.copy(photos / "red/r00.png", photos / "red/copy.png")
    Path("shots").mkdir()  # makes the dataset's name ambiguous
    after(*after(*after("embed", photos, "-m", tiny_vit, "--name", "shots", *ELSEWHERE)))
    after(*after(*after("index", "dataset:shots", *ELSEWHERE)))
    assert after(*after("dedup", "dataset:shots", *ELSEWHERE))[:2] == ["discover", "clean"]
    after(*after("diagnose", "clean", "-m", tiny_vit, "--images", 12, *ELSEWHERE))

    drawing = "--gallery", "clean", "--size", 9, "--name", "drawn", *ELSEWHERE
    assert after("transfer-set", "--queries", "clean", *drawing)[:3] == ["distill", "--from-run", "run-2/"]
    shutil.rmtree("run")
    assert after("transfer-set", "--queries", "dataset:shots", *drawing)[:2] == ["distill", "--labelled"]
    after(*after("transfer-set", "--queries", photos / "red", "-m", tiny_vit, *drawing))

    next(Path("my store").rglob("c/0/0")).unlink()
    assert cli(*after("verify", *ELSEWHERE, status=1)).status == 0
    assert not Path("default").exists()


def test_suggestions_keep_a_run_s_store_and_settings(cli, after, photos, tiny_vit):
    cli.json("discover", photos, "-k", 4, "-m", tiny_vit, "--out", "run", *ELSEWHERE)
    Path("known.csv").write_text("key,label\nr00.png,red\ng00.png,green\n")
    after(*after("evaluate", "run"))
    guided = Run.open("run-guided")
    assert (guided.n_clusters, guided.spaces) == (4, Run.open("run").spaces)
    assert after("organize", "run", "--out", "sorted")[-2:] == ["--store", str(Path("my store").absolute())]
    assert after("embed", photos, "-m", tiny_vit, *ELSEWHERE)[2:4] == ["--out", "run-2/"]
    assert not Path("default").exists()
