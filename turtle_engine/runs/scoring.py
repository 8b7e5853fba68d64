"""True labels of a dataset's rows. They are for scoring only."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.optimize import linear_sum_assignment

from embedstore import Dataset
from embedstore.store.keys import ItemSet

# More folders than this hold batches or days, not classes, and their table of counts would be huge.
MAX_CLASSES = 25_000


@dataclass(frozen=True)
class Truth:
    """Row `rows[i]` of the dataset is a `names[classes[i]]`."""

    rows: np.ndarray
    classes: np.ndarray
    names: list[str]

    @classmethod
    def from_folders(cls, dataset: Dataset, leave_out: Collection[int] = ()) -> Self | None:
        return cls._of(dataset, np.arange(len(dataset)), dataset.column("label").combine_chunks(), leave_out)

    @classmethod
    def from_labels(
        cls, dataset: Dataset, labels: Mapping[int, str], leave_out: Collection[int] = ()
    ) -> Self | None:
        return cls._of(dataset, np.array(list(labels)), pa.array(list(labels.values())), leave_out)

    @classmethod
    def _of(
        cls, dataset: Dataset, rows: np.ndarray, labels: pa.Array, leave_out: Collection[int]
    ) -> Self | None:
        """None unless there are classes to tell apart. What the fit knew is left out, with its copies."""
        keep = labels.is_valid().to_numpy(zero_copy_only=False)
        if leave_out:
            keep = keep & ~are_copies(dataset, rows, np.array(list(leave_out)))
        names = labels.filter(keep).unique().sort()
        if not 2 <= len(names) <= MAX_CLASSES:
            return None
        return cls(rows[keep], pc.index_in(labels.filter(keep), names).to_numpy(), names.to_pylist())

    def score(self, labels: np.ndarray, confidence: np.ndarray) -> dict[str, Any]:
        """`labels` and `confidence` cover the whole dataset."""
        from sklearn.metrics.cluster import contingency_matrix  # a run with no labels never waits for it

        from turtle_engine.metrics import score_clustering

        clusters = np.unique(labels[self.rows], return_inverse=True)[1]
        counts = contingency_matrix(self.classes, clusters)
        matched_classes, matched_clusters = linear_sum_assignment(counts, maximize=True)
        class_of_cluster = np.full(counts.shape[1], -1)
        class_of_cluster[matched_clusters] = matched_classes
        confident = np.argsort(-confidence[self.rows], kind="stable")[: (len(self.rows) + 1) // 2]
        right = class_of_cluster[clusters[confident]] == self.classes[confident]
        scores = asdict(score_clustering(self.classes, clusters))
        return scores | {"confident_half_accuracy": float(right.mean()), "scored_rows": len(self.rows)}


def are_copies(dataset: Dataset, rows: np.ndarray, originals: np.ndarray) -> np.ndarray:
    """Which of `rows` have the bytes of one of those."""
    items = dataset.vector_keys().items
    return ItemSet(items[originals]).contains(items[rows])
