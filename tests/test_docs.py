"""The examples in the documentation run as they are printed."""

import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from cli.reference import reference
from turtle_engine.runs.job_files import read_jobs

ROOT = Path(__file__).parents[1]


def example(page, language="python"):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)[1]


def test_the_readme_s_python(photos):
    for path in sorted(photos.rglob("*.png"))[12:]:
        path.unlink()
    exec(example("README.md"), names := {})
    assert len(names["labels"]) == 12 and set(names["labels"]) == set(range(10))


def test_reading_a_store_without_embedstore(store, photos, tiny_vit):
    dataset = store.embed(photos, tiny_vit)
    exec(example("docs/store-format.md"), names := {})
    vectors = names["read_vectors"](Path(store.address), "photos")
    np.testing.assert_array_equal([vectors[key] for key in dataset.keys], dataset.vectors())


def test_the_job_file():
    Path("jobs.toml").write_text(example("docs/runs.md", "toml"))
    assert len(read_jobs(Path("jobs.toml"))[0]) == 2 * (2 * 2 * 3 + 1)


def test_the_searcher(photos):
    for path in sorted(photos.rglob("*.png")):
        if path.stem[1:] >= "03":
            path.unlink()
    exec(example("docs/retrieval.md"), names := {})
    assert {key.partition("/")[0] for key in names["keys"]} == {"red"}


def test_the_openai_client(serve, paint, tiny_clip):
    paint("image.jpg")
    code = example("docs/service.md").replace("http://127.0.0.1:7997", serve().url)
    exec(code.replace("clip-vit-b32", Path(tiny_clip).name), names := {})
    assert np.linalg.norm(names["vector"]) == pytest.approx(1)


def test_the_command_reference_is_current():
    assert (ROOT / "docs/cli.md").read_text(encoding="utf-8") == reference(), "run `make docs`"


@pytest.mark.parametrize("package", ["embedstore", "retrieval", "turtle_engine", "transfer_engine"])
def test_the_public_names_are_listed(package):
    section = (
        (ROOT / "docs/python.md").read_text(encoding="utf-8").split(f"## `{package}`")[1].split("\n## ")[0]
    )
    listed = {
        name
        for cell in re.findall(r"^\| (`.*?) \|", section, re.MULTILINE)
        for name in re.findall(r"`(\w+)", cell)
    }
    module = import_module(package)
    assert listed == set(module.__all__) and all(getattr(module, name) for name in listed)


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
                anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
                assert anchor in anchors, f"{page.name}: {path}#{anchor}"


@pytest.mark.parametrize(
    "words, expected",
    [("embedstore dis", "discover distill"), ("embedstore tune --pro", "--prompts --prompt-depth")],
)
def test_the_shell_completes(cli, monkeypatch, words, expected):
    monkeypatch.setenv("_EMBEDSTORE_COMPLETE", "complete_bash")
    monkeypatch.setenv("COMP_WORDS", words)
    monkeypatch.setenv("COMP_CWORD", str(words.count(" ")))
    assert cli().out.split() == expected.split()
