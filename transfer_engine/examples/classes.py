"""Images that each have one class."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from embedstore import Dataset, InputError, View
from embedstore.io.files import content_id
from embedstore.io.user_tables import gap_or_class, refuse_lookalikes
from embedstore.sources.parts import suffix_of
from transfer_engine.examples.examples import VOID, Examples
from turtle_engine.runs.label_files import read_labels


@dataclass(frozen=True)
class Classes:
    """`numbers` has an entry for each row of the dataset, which is VOID where it has no label."""

    names: list[str]
    numbers: np.ndarray

    @property
    def identity(self) -> str:
        return content_id([self.names, self.numbers.tolist()])

    def of(self, row: int, views: Sequence[View], size: tuple[int, int] | None) -> np.ndarray:
        return np.full(len(views), self.numbers[row])


def classified(
    dataset: Dataset,
    table: Path | None = None,
    names: list[str] | None = None,
    owner: str = "the labelled set",
) -> Examples:
    """The rows that have a label: from `table`, or the dataset's own. `names` are the classes of `owner`."""
    if table is None:
        labels = {row: label for row, label in enumerate(dataset.labels) if label is not None}
        if names is None and suffix_of(dataset.source or "") in ("csv", "tsv", "txt"):  # typed by hand
            _check_spelling(dataset, labels)
    else:
        labels = read_labels(table, dataset)
    if not labels:
        raise InputError(
            f"No image of '{dataset.name}' has a label; put the images in a folder for each class, "
            "or list them in a table with the columns path and label."
        )
    names = names or sorted(set(labels.values()))
    if strangers := sorted(set(labels.values()) - set(names)):
        raise InputError(
            f"'{dataset.name}' has the class '{strangers[0]}', which {owner} lacks; "
            "spell the classes alike in both, or leave that one out."
        )
    numbers, number_of = np.full(len(dataset), VOID), {name: number for number, name in enumerate(names)}
    numbers[list(labels)] = [number_of[label] for label in labels.values()]
    return Examples(dataset, np.flatnonzero(numbers != VOID), Classes(names, numbers))


def _check_spelling(dataset: Dataset, labels: dict[int, str]) -> None:
    """As for a file of labels, except that a label which is its image's folder's name is meant as spelt."""
    keys = dataset.keys
    folders = {label for row, label in labels.items() if keys[row].split("/")[-2:-1] == [label]}
    first_rows = {label: row for row, label in reversed(labels.items())}
    places = {
        label: f"the row for {keys[row]} of '{dataset.name}'" for label, row in sorted(first_rows.items())
    }
    refuse_lookalikes(places, distinct=folders)
    if "NA" in places.keys() - folders:
        raise gap_or_class(places["NA"])


def class_numbers(examples: Examples) -> np.ndarray:
    assert isinstance(examples.truth, Classes)
    return examples.truth.numbers[examples.rows]


def check_classes(examples: Examples) -> list[str]:
    """Raises if these cannot be learnt from, and returns notes if they barely can."""
    assert examples.truth is not None
    counts, names = Counter(class_numbers(examples).tolist()), examples.truth.names
    if len(names) < 2:
        raise InputError(
            f"Every labelled image of '{examples.dataset.name}' is a '{names[0]}'; give at least two classes."
        )
    if empty := [name for number, name in enumerate(names) if not counts[number]]:
        raise InputError(f"Every labelled '{empty[0]}' is a test image too; label others, or change --test.")
    if not (lonely := [names[number] for number, count in sorted(counts.items()) if count == 1]):
        return []
    others = f", as do {len(lonely) - 1:,} more" if len(lonely) > 1 else ""
    return [
        f"The class '{lonely[0]}' has only one example{others}; expect errors there until you label more."
    ]
