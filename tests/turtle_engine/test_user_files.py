"""Tables of labels, lists of names and job files, as people save them."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embedstore import InputError, Store
from embedstore.backbones.vocabulary import built_in_vocabulary
from embedstore.io.name_lists import read_numbered_names
from turtle_engine.runs.job_files import read_jobs
from turtle_engine.runs.label_files import read_labels
from turtle_engine.runs.naming import read_names

EXPECTED = {"a/1.png": "cat", "b/é 2.png": "dog, small"}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory, paint, tiny_vit):
    folder = tmp_path_factory.mktemp("tables")
    for seed, name in enumerate(["a/1.png", "b/é 2.png", "a/twin.png", "b/twin.png", "=sum.png"]):
        paint(folder / "pets" / name, seed=seed)
    (folder / "pets/broken.png").touch()
    return Store(folder / "store").embed(folder / "pets", tiny_vit)


def saved(text, name="file.csv"):
    Path(name).write_bytes(text.encode() if isinstance(text, str) else text)
    return Path(name)


def by_key(path, dataset):
    return {dataset.keys[row]: label for row, label in read_labels(path, dataset).items()}


@pytest.mark.parametrize(
    "text",
    [
        'key,label\na/1.png,cat\nb/é 2.png,"dog, small"\n',
        "\ufeffKey;LABEL\r\na/1.png;cat\r\nb/é 2.png;dog, small\r\n;\r\n",
        "Class\tFile name\n\n cat \t1.png\ndog, small\te\u0301 2.PNG\n",
        'My labels, March\n,,\n,key,label\n,a\\1.png,cat\n,./b/é 2.png, "dog, small"\n,a/twin.png,\n',
        "sep=;\nimage;species\npets/a/1.png;cat\n{source}/b/é 2.png;dog, small\nbroken.png;cat\n",
        'a/1.png,cat\nb/é 2.png,"dog, small"\na/1.png,cat',
        'key,cluster,name,confidence\n"a/1.png",0,"cat",0.5\n"b/é 2.png",1,"dog, small",1\n',
    ],
)
def test_labels_read_the_same_however_they_were_saved(dataset, text):
    assert by_key(saved(text.replace("{source}", str(dataset.source))), dataset) == EXPECTED


def test_parquet_labels_with_gaps_and_our_own_escapes(dataset):
    table = pa.table({"Key": ["a/1.png", "=sum.png", "a/twin.png"], "label": [3.0, 4.0, float("nan")]})
    table = table.append_column("seen", pa.array([1, 2, 3], pa.timestamp("ns")))
    pq.write_table(table.append_column("embedding", [[[1.0]] * 3]), "labels.parquet")
    assert by_key(Path("labels.parquet"), dataset) == {"a/1.png": "3", "=sum.png": "4"}
    assert by_key(saved("key,label\n'=sum.png,'-x\n"), dataset) == {"=sum.png": "-x"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no header"),
        ("typo.png,cat\na/1.png,dog\n", "no header"),
        ("a/1.png,Smith, J\na/twin.png,dog\n", "no header"),
        ("key,label\na/1.png,#N/A\n", "holds no labels"),
        ("key,label\na/1.png,NA\n", "a gap or a class"),
        ("key,label\na/1.png,1\na/twin.png,1.0\n", "differ only in case or form"),
        ("file,name,species\na/1.png,Tom,cat\n", "call that column 'label'"),
        ("key,colour,size\na/1.png,red,3\n", "call that column 'label'"),
        ("key,label,Label\na/1.png,a,b\n", "mean the same"),
        ("key,label\n\na/9.png,cat\n", "'a/9.png' in line 3"),
        ("key,label\ntwin.png,cat\n", "could be a/twin.png or b/twin.png"),
        ("key,label\na/1.png,cat\n1.png,dog\n", "'cat' in line 2 .* but 'dog' in line 3"),
        ("key,label\na/1.png,cat\na/twin.png,Cat\n", "differ only in case"),
        ("key,label\na/1.png,dog, small\n", "more cells in line 2"),
        ('key,label\na/1.png,"cat\na/twin.png,dog\n', "line 2 .* quotation marks"),
        ("key,label\nb/é 2.png,cat".encode("utf-16"), "not UTF-8"),
    ],
)
def test_ambiguous_labels_name_the_cause(dataset, text, cause):
    with pytest.raises(InputError, match=cause):
        read_labels(saved(text), dataset)


@given(
    pieces=st.lists(
        st.sampled_from(["key", "label", "a/1.png", "x", "/", "..", *",;\t\n\r\"' \\\0"]), max_size=14
    )
)
def test_any_text_gives_labels_or_a_message(dataset, pieces):
    path = Path(dataset.source).parent / "fuzz.csv"
    path.write_text("key,label\n" + "".join(pieces))
    try:
        assert all(read_labels(path, dataset).values())
    except InputError as error:
        assert "fuzz.csv" in str(error)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("names.txt", "\ufeffsea lion\r\n\r\n oak \r\nsea lion\r\n"),
        ("names.csv", '"sea lion",\n"oak",\n'),
        ("names.csv", "Names\nsea\xa0lion\noak\u200b\0"),
        ("names.csv", "Our list\nid;Name\n1;sea lion\n2;oak\n"),
    ],
)
def test_names_read_the_same_however_they_were_saved(name, text):
    assert read_names(saved(text, name)) == ["sea lion", "oak"]


def test_unclear_names_are_refused():
    with pytest.raises(InputError, match=r"'label' in line 2 .* a name or a header"):
        read_names(saved("box\nlabel\ncan\njar", "names.txt"))
    with pytest.raises(InputError, match="one on each line"):
        read_names(saved("cat, dog, bird", "names.txt"))
    with pytest.raises(InputError, match="call that column 'name'"):
        read_names(saved("1,cat\n2,dog\n"))
    with pytest.raises(InputError, match="more cells in line 3"):
        read_names(saved("id,name\n1,cat\n2,dog, small\n"))


def test_classes_follow_their_numbers():
    assert read_numbered_names(saved("name;id\nroad;3\nsky;0\n")) == {0: "sky", 3: "road"}
    assert read_numbered_names(saved("sky\nroad\n", "classes.txt")) == {0: "sky", 1: "road"}
    assert read_numbered_names(saved("trainId,name\n255,rail\n0,road\n255,bridge\n")) == {0: "road"}
    with pytest.raises(InputError, match=r"line 3 .* whole number"):
        read_numbered_names(saved("id,name\n0,sky\none,road\n"))


def test_the_vocabulary_is_clean():
    words = built_in_vocabulary()
    assert len(set(words)) == len(words) > 500
    assert all(word == word.strip(" ,") and word for word in words)


def test_a_job_file_is_a_grid_with_defaults_and_stable_names():
    Path("plans/photos").mkdir(parents=True)
    first = 'K = [3, "auto"]\npreset = "paper"\n'
    first += '[[job]]\ndata = ["photos", "mine"]\nmodels = [["a"], ["a", "b"]]\n'
    jobs, out = read_jobs(saved(first + '[[job]]\ndata = "mine"\nk = 9\n', "plans/jobs.toml"))
    assert (out, len(jobs), len({job.name for job in jobs})) == (Path("plans/runs"), 9, 9)
    assert {job.data for job in jobs} == {Path("plans/photos"), "dataset:mine"}
    assert (jobs[-1].k, jobs[-1].models) == (9, ["clip-vit-l14", "dinov2-g"])
    assert read_jobs(saved(first, "plans/fewer.toml"))[0] == jobs[:8]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("data = ", "not valid TOML"),
        ("data = " + "[" * 5000, "not valid TOML"),
        ('data = "C:\\Users\\me"', "not valid TOML.*single quotes"),
        ('data = "photos\\train"', "control character.*single quotes"),
        (f'data = "a"\nseed = {2**64}', "too large"),
        ("seed = " + "9" * 5000, "not valid TOML"),
        ("k = 3", "its `data`"),
        ('data = "a"\nclusters = 3', "no setting `clusters`"),
        ('data = "a"\nk = 2.5', "whole number"),
        ('data = "a"\nk = []', "whole number"),
        ('data = "a"\nmodels = [["a"], "b"]', "list of model names"),
        (f'data = "a"\nk = {list(range(200))}\nseed = {list(range(200))}', "limit of 10,000 jobs"),
    ],
    ids=lambda text: text[:24],
)
def test_bad_job_files_name_the_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        read_jobs(saved(text, "jobs.toml"))
