"""Reading a TOML file of discovery jobs."""

import itertools
import math
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from embedstore import InputError
from embedstore.backbones.catalogue import catalogue, preset_models
from embedstore.io.files import content_id, user_path
from embedstore.io.remote import is_url
from embedstore.io.user_tables import read_text
from embedstore.sources.plan import is_source
from embedstore.store.datasets import as_name
from embedstore.store.naming import DATASET_PREFIX

MAX_JOBS = 10_000
MAX_FILE_BYTES = 16 * 2**20

_BACKSLASH_CURE = "write paths with / or in 'single quotes'"

# Each setting's type, and how a message names that. A list of such values is an axis of the grid.
_SETTINGS: dict[str, tuple[type, str]] = {
    "data": (str, "a source or a dataset's name"),
    "models": (list, "a list of model names"),
    "preset": (str, "a preset's name"),
    "k": (int, 'a whole number or "auto"'),
    "seed": (int, "a whole number"),
    "solver": (str, "a solver's name"),
    "steps": (int, "a whole number"),
    "labels": (str, "a file"),
    "names": (str, "a file"),
}


@dataclass(frozen=True)
class Job:
    """`name` is that of its run folder. It stays the same when other jobs are added or the file moves."""

    name: str
    data: str | Path
    models: list[str] | None
    k: int | Literal["auto"]
    seed: int
    solver: str
    steps: int | None
    labels: Path | None
    names: Path | None


def read_jobs(path: Path) -> tuple[list[Job], Path]:
    """The jobs, and the folder for their runs. Paths in the file are relative to it."""
    text = read_text(path, limit=MAX_FILE_BYTES)
    try:
        parsed = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        cure = f"; {_BACKSLASH_CURE}" if re.search(r'"[^"\n]*\\', text) else ""
        raise InputError(f"{path} is not valid TOML: {error}{cure}.") from None
    document = _lowered(parsed, str(path))
    out = document.pop("out", "runs")
    tables = document.pop("job" if "job" in document else "jobs", [{}])
    tables = tables if isinstance(tables, list) else [tables]
    if not isinstance(out, str) or not tables or not all(isinstance(table, dict) for table in tables):
        raise InputError(f"In {path}, `out` must be a folder's name in quotes, and each job a [[job]] table.")
    _check_value("out", out, str(path))

    jobs: dict[str, Job] = {}
    for number, table in enumerate(tables, 1):
        place = f"job {number} of {path}"
        own = _lowered(table, place)
        # A job's own choice of models replaces the file's, whichever way either is made.
        shared = {
            k: v
            for k, v in document.items()
            if k not in ("models", "preset") or not own.keys() & {"models", "preset"}
        }
        axes = {name: _axis(name, value, place) for name, value in (shared | own).items()}
        if "data" not in axes or {"models", "preset"} <= axes.keys():
            raise InputError(f"Give {place} its `data`, and no more than one of `models` and `preset`.")
        if len(jobs) + math.prod(map(len, axes.values())) > MAX_JOBS:
            raise InputError(f"{path} makes more than the limit of {MAX_JOBS:,} jobs; split it.")
        for values in itertools.product(*axes.values()):
            job = _job(dict(zip(axes, values, strict=True)), path.parent)
            jobs[job.name] = job
    return list(jobs.values()), path.parent / user_path(out)


def _lowered(table: dict[str, Any], place: str) -> dict[str, Any]:
    lowered = {name.lower(): value for name, value in table.items()}
    if len(lowered) < len(table):
        raise InputError(f"A setting appears twice in {place}, in different letter case; keep one.")
    return lowered


def _axis(name: str, value: Any, place: str) -> list[Any]:
    if name not in _SETTINGS:
        raise InputError(f"There is no setting `{name}` (in {place}); choose from {', '.join(_SETTINGS)}.")
    values = value if isinstance(value, list) else [value]
    if name == "models" and all(isinstance(item, str) for item in values):
        values = [values]  # one set of models
    kind, description = _SETTINGS[name]
    for item in values or [None]:
        nested_ok = not isinstance(item, list) or (item and all(isinstance(model, str) for model in item))
        if not (type(item) is kind and nested_ok) and (name, item) != ("k", "auto"):
            raise InputError(f"`{name}` in {place} must be {description}, or a list of those, not {value!r}.")
        for single in item if isinstance(item, list) else [item]:
            _check_value(name, single, place)
    return values


def _check_value(name: str, value: str | int, place: str) -> None:
    if isinstance(value, int):
        if not -(2**63) <= value < 2**63:  # TOML's own range, which tomllib does not enforce
            raise InputError(f"`{name}` in {place} is too large a number; correct it.")
    elif re.search(r"[\x00-\x1f]", value):  # in "photos\train", \t is a tab
        raise InputError(
            f"`{name}` in {place} reads as {value!r}, with a control character; {_BACKSLASH_CURE}."
        )


def _job(given: dict[str, Any], base: Path) -> Job:
    settings: dict[str, Any] = {"k": "auto", "seed": 0, "solver": "fast"} | given
    models = preset_models(settings["preset"]) if "preset" in settings else settings.get("models")

    def beside(name: str) -> Path:
        return base / user_path(name)

    def folder_or_dataset(name: str) -> str | Path:
        if name.startswith(DATASET_PREFIX) or is_url(name):
            return name
        if is_source(str(beside(name).absolute())) or name != as_name(name):
            return beside(name)
        return DATASET_PREFIX + name

    parts = [
        Path(settings["data"]).name[:20],
        "+".join(Path(m).name for m in models or ())[:24],
        f"k{settings['k']}",
    ]
    return Job(
        name=f"{as_name('_'.join(filter(None, parts)))}_{content_id(settings)[:8]}",
        data=folder_or_dataset(settings["data"]),
        models=models
        and [str(beside(m)) if m not in catalogue() and beside(m).is_dir() else m for m in models],
        k=settings["k"],
        seed=settings["seed"],
        solver=settings["solver"],
        steps=settings.get("steps"),
        labels=beside(settings["labels"]) if "labels" in settings else None,
        names=beside(settings["names"]) if "names" in settings else None,
    )
