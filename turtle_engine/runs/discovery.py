"""The main job: images in, a run folder out."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors.numpy import save

from embedstore import Dataset, InputError, Progress, Store
from embedstore.backbones.vocabulary import built_in_vocabulary
from embedstore.devices import resolve_device
from embedstore.io.files import content_id, user_path
from embedstore.io.outputs import check_output_folder, output_folder
from embedstore.io.tables import write_csv
from embedstore.io.user_tables import check_table_file
from embedstore.store.store import Data, Model
from turtle_engine.fitting import Fit, fit_clusters
from turtle_engine.paper import PaperRecipe
from turtle_engine.report.page import Findings, render_report
from turtle_engine.runs import run as files
from turtle_engine.runs.label_files import read_labels
from turtle_engine.runs.members import Members, describe_members
from turtle_engine.runs.naming import name_vectors, read_names, suggest_names, text_space, unused_name
from turtle_engine.runs.run import Cluster, Run
from turtle_engine.runs.scoring import Truth

SOLVERS = ("fast", "paper", "paper-grid")
OUTPUT_KIND = "run"
NO_STRUCTURE = "The data shows no more structure than noise would: these clusters are arbitrary."


def discover(
    data: Data,
    out: str | Path,
    *,
    n_clusters: int | Literal["auto"] = "auto",
    models: Model | Sequence[Model] | None = None,
    labels: str | Path | Mapping[str, str] | None = None,
    names: str | Path | Sequence[str] | None = None,
    solver: str = "fast",
    steps: int | None = None,
    seed: int = 0,
    store: Store | None = None,
    reuse: bool = False,
) -> Run:
    """Finds the categories of a folder or dataset, embedding what the store lacks, and writes a run folder.

    `labels` are known ones, in a table or by key. `names` are the words to suggest names from: a file, a list
    (empty for no suggestions), or by default a built-in vocabulary. `steps` shortens the paper's solvers.
    With `reuse`, a run in `out` that was made from the same images and settings is returned as it is.
    """
    store, out = store or Store(), user_path(out)
    _check_settings(n_clusters, solver, steps, seed, labels)
    resolve_device(store.device)
    words = (
        read_names(user_path(names))
        if isinstance(names, str | Path)
        else None
        if names is None
        else list(names)
    )
    if isinstance(labels, str | Path):
        check_table_file(user_path(labels))
    if not reuse:
        check_output_folder(out, OUTPUT_KIND)

    dataset = store.load(data, models)
    notes: list[str] = []
    known = (
        read_labels(user_path(labels), dataset, notes)
        if isinstance(labels, str | Path)
        else _by_row(labels, dataset)
    )
    settings = {
        "n_clusters": n_clusters,
        "solver": solver,
        "steps": steps,
        "seed": seed,
        "labels": content_id(known) if known else None,
        "names": None if words is None else content_id(words),
    }
    if reuse:
        if earlier := _same_run(out, dataset, settings, any_models=not models):
            return earlier
        check_output_folder(out, OUTPUT_KIND)
    return _Discovery(store, dataset, settings, known, words, notes).write(out)


def known_ids(known: dict[int, str], n_rows: int) -> np.ndarray | None:
    """Known labels as `Turtle` takes them: the classes are numbered in sorted order, and -1 is unknown."""
    if not known:
        return None
    ids = np.full(n_rows, -1)
    ids[list(known)] = np.unique(list(known.values()), return_inverse=True)[1]
    return ids


def _by_row(labels: Mapping[str, str] | None, dataset: Dataset) -> dict[int, str]:
    if not labels:
        return {}
    if strangers := labels.keys() - dataset.keys:
        raise InputError(f"The dataset '{dataset.name}' has no image with the key '{min(strangers)}'.")
    return {row: labels[key] for row, key in enumerate(dataset.keys) if key in labels}


def _check_settings(n_clusters: object, solver: str, steps: int | None, seed: int, labels: object) -> None:
    """The faults that can be seen before any image is embedded."""
    if n_clusters != "auto" and not (type(n_clusters) is int and n_clusters >= 2):
        raise InputError(
            f"The number of clusters must be 2 or more, not {n_clusters!r}; leave it out to estimate it."
        )
    if solver not in SOLVERS:
        raise InputError(f"There is no solver '{solver}'; choose from {', '.join(SOLVERS)}.")
    if solver != "fast" and (n_clusters == "auto" or labels is not None):
        raise InputError(
            f"The solver '{solver}' needs -k and takes no --labels; the default solver does both."
        )
    if steps is not None and (solver == "fast" or steps < 1):
        raise InputError("--steps takes a positive number, and goes with --solver paper or paper-grid.")
    if not 0 <= seed < 2**32:
        raise InputError(f"The seed must be from 0 to {2**32 - 1}, not {seed}.")


def _same_run(out: Path, dataset: Dataset, settings: dict[str, Any], *, any_models: bool) -> Run | None:
    """With `any_models`, spaces that the dataset has gained since do not make the run out of date."""
    if not (out / files.RECORD).is_file():
        return None
    run = Run.open(out)
    spaces = [space for space in dataset.spaces if space in run.spaces or not any_models]
    same = run.dataset["content"] == dataset.content(spaces) and run.settings == settings
    return run if same and run.is_complete() else None


@dataclass(frozen=True)
class _Discovery:
    store: Store
    dataset: Dataset
    settings: dict[str, Any]
    known: dict[int, str]
    words: list[str] | None
    notes: list[str]

    def write(self, out: Path) -> Run:
        dataset, settings = self.dataset, self.settings
        for space in dataset.spaces:
            if len(space.shape) != 1:
                raise InputError(
                    f"Rows of '{space.name}' have shape {space.shape}; discovery needs one vector each."
                )
        spaces = [dataset.vectors(space) for space in dataset.spaces]
        fit = fit_clusters(
            spaces,
            settings["n_clusters"],
            known=known_ids(self.known, len(dataset)),
            solver=settings["solver"],
            recipe=PaperRecipe(steps=settings["steps"]) if settings["steps"] else None,
            random_state=np.random.RandomState(settings["seed"]),
            device=self.store.device,
            on_progress=self.store.on_progress,
        )

        members = describe_members(spaces, fit.labels, fit.confidence, fit.n_clusters)
        truth = Truth.from_folders(dataset, leave_out=self.known)
        run = self._record(out, fit, members, truth)
        table = run.label_table(dataset.column("key"), fit.labels, fit.confidence)
        suspects = {int(row): self.known[int(row)] for row in fit.suspects}

        self.store.on_progress(Progress("Writing the report", 0, 1))
        report = render_report(
            Findings(run, dataset, spaces, fit.labels, fit.confidence, members, truth, suspects)
        )
        with output_folder(out, OUTPUT_KIND) as folder:
            pq.write_table(table, folder / files.LABELS)
            write_csv(table, folder / files.LABELS_CSV)
            (folder / files.MODEL).write_bytes(save(fit.encoder.to_tensors()))
            (folder / files.REPORT).write_text(report, encoding="utf-8")
            (folder / files.RECORD).write_text(json.dumps(run.to_json(), indent=2), encoding="utf-8")
            if self.known:
                pq.write_table(_with_given(table, self.known).select(["key", "given"]), folder / files.KNOWN)
                write_csv(_with_given(table, suspects).drop_columns("name_source"), folder / files.SUSPECTS)
        self.store.on_progress(Progress("Writing the report", 1, 1))
        return run

    def _record(self, out: Path, fit: Fit, members: list[Members], truth: Truth | None) -> Run:
        dataset = self.dataset
        notes = self.notes + ([] if fit.structure.found else [NO_STRUCTURE])
        given = sorted(set(self.known.values()))
        try:
            suggested = self._suggestions(members, given)
        except InputError as error:  # the clusters are worth having without names
            suggested = {}
            notes.append(f"No names were suggested. {error}")

        clusters = []
        for number, size in enumerate(np.bincount(fit.labels, minlength=fit.n_clusters).tolist()):
            if number < len(given):
                clusters.append(Cluster(number, given[number], "known", size))
            elif number in suggested:
                clusters.append(Cluster(number, suggested[number], "suggested", size))
            else:
                clusters.append(Cluster(number, unused_name(f"cluster {number}", given), "number", size))

        held = {"images": len(dataset), "failed": len(dataset.failures), "computed": 0}
        counts = (
            asdict(dataset.counts)
            if dataset.counts
            else held | {"cached": len(dataset) * len(dataset.spaces)}
        )
        return Run(
            path=out,
            store=self.store.address,
            dataset={
                "name": dataset.name,
                "version": dataset.version,
                "content": dataset.content(dataset.spaces),
            },
            spaces=list(dataset.spaces),
            settings=self.settings,
            clusters=clusters,
            structure=asdict(fit.structure),
            k_search=asdict(fit.k_search) if fit.k_search else None,
            scores=truth.score(fit.labels, fit.confidence) if truth else None,
            counts=counts | {"known": len(self.known), "suspects": len(fit.suspects)},
            notes=notes,
        )

    def _suggestions(self, members: list[Members], given: list[str]) -> dict[int, str]:
        space = text_space(self.dataset.spaces)
        if space is None and self.words:
            raise InputError("Names come from a CLIP model's text tower, and this run used none.")
        taken = {name.casefold() for name in given}
        words = built_in_vocabulary() if self.words is None else self.words
        free = [position for position, word in enumerate(words) if word.casefold() not in taken]
        unnamed = [number for number in range(len(given), len(members)) if len(members[number].typical)]
        if space is None or not free or not unnamed:
            return {}
        centres = np.array([members[number].centres[self.dataset.spaces.index(space)] for number in unnamed])
        chosen = suggest_names(centres, name_vectors(self.store, space, words)[free])
        return {unnamed[cluster]: words[free[word]] for cluster, word in chosen.items()}


def _with_given(table: pa.Table, given: dict[int, str]) -> pa.Table:
    rows = table.take(pa.array(list(given), pa.int64()))
    return rows.add_column(1, "given", pa.array(list(given.values()), pa.string()))
