"""The visual report of a transfer set."""

import numpy as np

from embedstore import Dataset
from embedstore.arrays import unit_length
from embedstore.reports.charts import LineChart
from embedstore.reports.thumbnails import thumbnails
from retrieval.sheets import Sheet, Strip, Tile
from retrieval.transfer.gallery import Candidates
from retrieval.transfer.selection import Drawn

QUERIES_SHOWN, DRAWS_SHOWN, CURVE_POINTS = 60, 9, 60


def transfer_sheet(
    dataset: Dataset,
    asking: Dataset,
    candidates: Candidates,
    drawn: Drawn,
    method: str,
    counts: dict[str, int],
    notes: list[str],
) -> Sheet:
    distances = _distance(drawn.scores)
    row_of_draw = np.argsort(dataset.column("draw")[: len(distances)].to_numpy())
    served = np.unique(drawn.queries)
    draws = {
        query: np.flatnonzero(drawn.queries == query) for query in _spread(served, QUERIES_SHOWN).tolist()
    }
    shown = {query: _spread(mine[np.argsort(distances[mine])], DRAWS_SHOWN) for query, mine in draws.items()}
    pictures = thumbnails(dataset, (row for mine in shown.values() for row in row_of_draw[mine].tolist()))
    leads, strips = thumbnails(asking, shown), []
    for query, mine in shown.items():
        key = asking.column("key")[query].as_py()
        tiles = [
            Tile(pictures[row], dataset.column("key")[row].as_py(), f"{distance:.2f}")
            for row, distance in zip(row_of_draw[mine].tolist(), distances[mine], strict=True)
        ]
        strips.append(Strip(f"{key} drew {len(draws[query]):,}", Tile(leads[query], key, "query"), tiles))
    return Sheet(
        "transfer set",
        f"{dataset.name}, from {candidates.dataset.name}",
        f"Method: {method}, in {asking.space().name}. Strips run from the nearest draw to the farthest.",
        strips,
        len(served) - len(strips),
        {name: f"{count:,}" for name, count in counts.items()}
        | {"queries served": f"{len(served):,} of {len(asking):,}"},
        notes,
        _chart(distances, _chance_distance(asking, candidates)),
    )


def _chart(distances: np.ndarray, chance: float) -> LineChart:
    parts = np.array_split(np.arange(len(distances)), min(CURVE_POINTS, len(distances)))
    drawn = [(part[-1] + 1, distances[part].mean()) for part in parts]
    return LineChart.of({"drawn": drawn, "by chance": [(0, chance), (len(distances), chance)]}, "draws")


def _chance_distance(asking: Dataset, candidates: Candidates) -> float:
    rng = np.random.default_rng(0)
    queries, images = (
        unit_length(rows[rng.integers(len(rows), size=1000)]) for rows in (asking.vectors(), candidates)
    )
    return float(_distance(queries @ images.T).mean())


def _distance(cosines: np.ndarray) -> np.ndarray:
    return np.sqrt((2 - 2 * cosines).clip(min=0))


def _spread(values: np.ndarray, count: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(count, len(values))).round().astype(int)]
