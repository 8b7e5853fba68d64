"""Scoring a run against true labels, beside the baselines."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from embedstore import Dataset, InputError, Progress, Store
from embedstore.arrays import unit_length
from embedstore.devices import resolve_device
from embedstore.io.files import user_path
from turtle_engine.baselines import kmeans_labels, linear_probe
from turtle_engine.estimator import Turtle
from turtle_engine.hume import hume_labels
from turtle_engine.metrics import Scores, score_clustering
from turtle_engine.runs.discovery import known_ids
from turtle_engine.runs.label_files import read_labels
from turtle_engine.runs.naming import name_vectors, text_space
from turtle_engine.runs.run import Run
from turtle_engine.runs.scoring import Truth, are_copies

HELD_OUT_SHARE = 0.2
MAX_ROWS = 25_000  # for the comparison; the run's own scores use every labelled row

# These name the class, so they get no matching of clusters to classes.
CLASSIFIERS = ("zero_shot", "linear_probe")


@dataclass(frozen=True)
class Evaluation:
    """The first five fields score the run on all labelled rows.

    The rest is measured on `held_out_rows` of them: the run (`held_out`), and `baselines` that were fitted
    without those rows, the default solver among them as `turtle`. `skipped` says why a baseline is missing.
    """

    accuracy: float
    nmi: float
    ari: float
    confident_half_accuracy: float
    scored_rows: int
    held_out_rows: int
    held_out: Scores
    baselines: dict[str, Scores]
    skipped: dict[str, str]


def evaluate(
    run: str | Path | Run, labels: str | Path | None = None, *, seed: int = 0, store: Store | None = None
) -> Evaluation:
    """True labels come from the table `labels`, else from folder names. Any the fit knew do not count."""
    run = Run.open(run)
    store = store or Store(run.store)
    dataset = run.open_dataset(store)
    given = run.known_labels()
    known = {row: given[key] for row, key in enumerate(dataset.keys) if key in given} if given else {}
    if labels is None:
        truth = Truth.from_folders(dataset, leave_out=known)
    else:
        truth = Truth.from_labels(dataset, read_labels(user_path(labels), dataset), leave_out=known)
    if truth is None:
        raise InputError(
            "Scoring needs true labels of two or more classes, besides any that the run was given; "
            "pass --labels FILE, or keep the images in one folder per class."
        )

    clusters = run.clusters_of(dataset)
    comparison = _Comparison(run, dataset, store, truth, known, seed)
    baselines, skipped = comparison.run_all()
    return Evaluation(
        **truth.score(clusters, run.labels()["confidence"].to_numpy()),
        held_out_rows=len(comparison.test_rows),
        held_out=score_clustering(comparison.test_classes, clusters[comparison.test_rows]),
        baselines=baselines,
        skipped=skipped,
    )


class _Comparison:
    """One split, on which every method is fitted and scored."""

    def __init__(
        self, run: Run, dataset: Dataset, store: Store, truth: Truth, known: dict[int, str], seed: int
    ) -> None:
        self._run, self._store, self._names, self._seed = run, store, truth.names, seed
        self._device = resolve_device(store.device)
        rng = np.random.default_rng(seed)
        labelled = rng.permutation(truth.rows)[:MAX_ROWS]
        self.test_rows, labelled = np.split(labelled, [max(1, round(len(labelled) * HELD_OUT_SHARE))])
        labelled = labelled[~are_copies(dataset, labelled, self.test_rows)]
        given = np.array(list(known), dtype=int)
        others = rng.permutation(np.setdiff1d(np.arange(len(dataset)), np.concatenate([truth.rows, given])))
        others = others[~are_copies(dataset, others, self.test_rows)]
        train_rows = np.concatenate(
            [given, labelled, others[: MAX_ROWS - len(labelled) - len(self.test_rows)]]
        )

        classes = np.full(len(dataset), -1)
        classes[truth.rows] = truth.classes
        self.test_classes, self._train_classes = classes[self.test_rows], classes[train_rows]
        self._known = known_ids(dict(enumerate(known.values())), len(train_rows))
        spaces = [dataset.vectors(space) for space in run.spaces]
        self._train, self._test = [s[train_rows] for s in spaces], [s[self.test_rows] for s in spaces]

    def run_all(self) -> tuple[dict[str, Scores], dict[str, str]]:
        methods: dict[str, Callable[[], np.ndarray]] = {
            "turtle": self._turtle,
            "kmeans": self._kmeans,
            "hume": self._hume,
            "zero_shot": self._zero_shot,
            "linear_probe": self._probe,
        }
        scores, skipped = {}, {}
        for done, (name, method) in enumerate(methods.items()):
            self._store.on_progress(Progress("Fitting baselines", done, len(methods)))
            try:
                predicted = method()
            except InputError as error:
                skipped[name] = str(error)
                continue
            scores[name] = score_clustering(self.test_classes, predicted)
            if name in CLASSIFIERS:
                scores[name] = replace(scores[name], accuracy=float(np.mean(predicted == self.test_classes)))
        self._store.on_progress(Progress("Fitting baselines", len(methods), len(methods)))
        return scores, skipped

    def _turtle(self) -> np.ndarray:
        turtle = Turtle(self._run.n_clusters, random_state=self._seed, device=self._device)
        return turtle.fit(self._train, known=self._known).predict(self._test)

    def _kmeans(self) -> np.ndarray:
        if len(self._train[0]) < self._run.n_clusters:
            raise InputError("There are fewer rows than clusters once some are held out.")
        return kmeans_labels(self._train, self._run.n_clusters, self._test, seed=self._seed)

    def _hume(self) -> np.ndarray:
        if len(self._train) < 2 or self._run.n_clusters > min(self._train[-1].shape):
            raise InputError("HUME needs two spaces, and no more clusters than the last has columns or rows.")
        return hume_labels(
            self._train, self._run.n_clusters, self._test, seed=self._seed, device=self._device
        )

    def _zero_shot(self) -> np.ndarray:
        space = text_space(self._run.spaces)
        if space is None:
            raise InputError("Zero-shot needs a CLIP model, and this run used none.")
        images = unit_length(self._test[self._run.spaces.index(space)])
        return (images @ name_vectors(self._store, space, self._names).T).argmax(axis=1)

    def _probe(self) -> np.ndarray:
        if not (labelled := self._train_classes >= 0).any():
            raise InputError("No labelled image is left once some are held out.")
        return linear_probe(
            [space[labelled] for space in self._train], self._train_classes[labelled], self._test
        )
