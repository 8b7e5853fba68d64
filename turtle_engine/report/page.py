"""Choosing what the report shows, within a fixed budget, and rendering it."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from embedstore import Dataset
from embedstore.arrays import Rows
from embedstore.reports.pages import render
from embedstore.reports.thumbnails import thumbnails
from turtle_engine.report.charts import confusion, k_curve, scatter_map, thickest_place
from turtle_engine.runs.members import Members
from turtle_engine.runs.run import Cluster, Run
from turtle_engine.runs.scoring import Truth

MAX_THUMBNAILS = 1200
MAX_PER_CLUSTER = 12
MIN_PER_CLUSTER = 3
MAX_LISTED_CLUSTERS = 2000
MAX_SUSPECTS = 48
MAX_FAILURES = 100


@dataclass(frozen=True)
class Findings:
    """`suspects` maps a row to the label that the user gave it."""

    run: Run
    dataset: Dataset
    spaces: Sequence[Rows]
    labels: np.ndarray
    confidence: np.ndarray
    members: list[Members]
    truth: Truth | None
    suspects: dict[int, str]


@dataclass(frozen=True)
class Card:
    cluster: Cluster
    typical: list[int]
    least_certain: list[int]


def render_report(findings: Findings) -> str:
    run, labels = findings.run, findings.labels
    by_size = sorted(run.clusters, key=lambda cluster: -cluster.size)
    cards = _cards(by_size, findings.members)
    suspects = dict(itertools.islice(findings.suspects.items(), MAX_SUSPECTS))
    pictured = [*suspects, *(row for card in cards for row in (*card.typical, *card.least_certain))]
    keys = findings.dataset.column("key")
    scatter = scatter_map(findings.spaces, labels, run.settings["seed"])

    return render(
        __package__ or "",
        "report.html.jinja",
        {},
        run=run,
        listed=by_size[:MAX_LISTED_CLUSTERS],
        cards=cards,
        suspects=suspects,
        failures=findings.dataset.failures[:MAX_FAILURES],
        labels=labels,
        confidence=findings.confidence,
        key_of=lambda row: keys[int(row)].as_py(),
        thumbnails=thumbnails(findings.dataset, pictured),
        points=list(zip(scatter.rows.tolist(), scatter.positions.tolist(), strict=True)),
        captions=_captions(by_size[:20], labels[scatter.rows], scatter.positions),
        curve=run.k_search and k_curve(run.k_search),
        confusion=findings.truth and confusion(findings.truth, labels, run.n_clusters),
    )


def _cards(clusters: list[Cluster], members: list[Members]) -> list[Card]:
    each = int(np.clip(MAX_THUMBNAILS // len(clusters), MIN_PER_CLUSTER, MAX_PER_CLUSTER))
    unsure = each // 3
    return [
        Card(
            c,
            members[c.cluster].typical[: each - unsure].tolist(),
            members[c.cluster].least_certain[:unsure].tolist(),
        )
        for c in clusters[: MAX_THUMBNAILS // each]
    ]


def _captions(
    clusters: list[Cluster], labels: np.ndarray, positions: np.ndarray
) -> list[tuple[Cluster, np.ndarray]]:
    """Where to write each cluster's name on the map. A name that would cover another is left off."""
    captions: list[tuple[Cluster, np.ndarray]] = []
    for cluster in clusters:
        if (mine := labels == cluster.cluster).any():
            place = thickest_place(positions[mine])
            if all((abs(place - other) > (0.12, 0.05)).any() for _, other in captions):
                captions.append((cluster, place))
    return captions
