"""A user's file of labels, joined to a dataset by key."""

import itertools
import os
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from embedstore import Dataset, InputError
from embedstore.io.tables import unescape_cell
from embedstore.io.user_tables import (
    GAPS,
    LABEL_HEADINGS,
    PATH_HEADINGS,
    Row,
    check_width,
    class_name,
    find_column,
    gap_or_class,
    read_rows,
    refuse_lookalikes,
)
from embedstore.store.keys import first_equal

KEY_HEADINGS = [{"key"}, *PATH_HEADINGS]


def read_labels(path: Path, dataset: Dataset, notes: list[str] | None = None) -> dict[int, str]:
    """Labels by row of the dataset. Empty labels, and images that failed to embed, are passed over.

    An image that a selection left out gives its label to an identical file that has none. `notes` gains a
    sentence on those that have no such file.
    """
    finder = _KeyFinder(dataset)

    def is_bare_pair(row: Row) -> bool:
        return len(row.cells) == 2 and bool(finder.matches(row.cells[0]) or finder.twins(row.cells[0]))

    def is_header(row: Row) -> bool:
        return sum(map(bool, row.cells)) > 1 and any(
            group.intersection(row.headings) for group in KEY_HEADINGS
        )

    rows = read_rows(path, is_header)
    if (header := next(rows, None)) is None:
        # With no header nothing marks the start, so no row may be taken for a title and dropped.
        rows = read_rows(path, is_bare_pair, skip_titles=False)
        if (first := next(rows, None)) is None:
            raise InputError(f"{path} has no header that names the images' column; start it with: key,label")
        header, rows = Row("", ["key", "label"]), itertools.chain([first], rows)
    key_column, label_column = _columns(header)

    labels: dict[int, tuple[str, Row]] = {}
    passed_on: dict[int, tuple[str, Row]] = {}
    unused: list[str] = []
    for row in rows:
        check_width(row, header)
        label = class_name(row.cell(label_column))
        if label == "NA":
            raise gap_or_class(row.place)
        if label in GAPS or row.headings == header.headings:
            continue
        matches = finder.matches(key := row.cell(key_column))
        if not matches and (twins := finder.twins(key)):
            if len(twins) == 1 and (twin := twins.pop()) is not None:
                passed_on.setdefault(twin, (label, row))
            else:
                unused.append(key)
        elif (number := finder.only(matches, key, row.place)) is not None:
            earlier, earlier_row = labels.setdefault(number, (label, row))
            if earlier != label:
                raise InputError(
                    f"{dataset.keys[number]} is '{earlier}' in {earlier_row.place} "
                    f"but '{label}' in {row.place}; keep one."
                )
    labels = passed_on | labels
    if unused:
        note = (
            f"{len(unused):,} labels in {path} are of images that '{dataset.name}' left out, such as "
            f"{unused[0]}, and are not used; label those that it kept."
        )
        if not labels:
            raise InputError(note)
        if notes is not None:
            notes.append(note)
    if not labels:
        raise InputError(
            f"{path} holds no labels; give it a row with a key and a label for each known image."
        )
    first_places: dict[str, str] = {}
    for label, row in labels.values():
        first_places.setdefault(label, row.place)
    refuse_lookalikes(first_places)
    return {number: label for number, (label, _) in sorted(labels.items())}


def _columns(header: Row) -> tuple[int, int]:
    key = find_column(header, KEY_HEADINGS)
    ours = {"key", "cluster", "name"} <= set(header.headings)  # an edited labels.csv
    label = find_column(header, [*LABEL_HEADINGS, {"name"}] if ours else LABEL_HEADINGS)
    others = [column for column, cell in enumerate(header.cells) if cell and column != key]
    if key is None or (label is None and len(others) != 1):
        raise InputError(f"No column in {header.place} is clearly the label; call that column 'label'.")
    return key, others[0] if label is None else label


def _loose(text: str) -> str:
    return unicodedata.normalize("NFC", text).casefold()


class _KeyFinder:
    """Finds an image by its key, its path, or a tail of its key that no other image shares."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset
        self._keys = [*dataset.keys, *(failure.key for failure in dataset.failures)]
        self._exact = {key: number for number, key in enumerate(self._keys)}

    def only(self, matches: list[int], text: str, place: str) -> int | None:
        """The one row that `text` matches, or None if that image failed to embed."""
        if not matches:
            raise InputError(
                f"'{text}' in {place} is no image of '{self._dataset.name}', "
                f"whose keys look like '{self._keys[0]}'; correct or remove it."
            )
        if len(matches) > 1:
            first, second = (self._keys[number] for number in matches[:2])
            raise InputError(f"'{text}' in {place} could be {first} or {second}; write the whole key.")
        return matches[0] if matches[0] < len(self._dataset) else None

    def twins(self, text: str) -> set[int | None]:
        """For each image of the parent that `text` matches, our row with the same bytes, or None."""
        return {self._twins.get(match) for match in self._parent.matches(text)} if self._parent else set()

    def matches(self, text: str) -> list[int]:
        for spelling in (text, unescape_cell(text)):
            if spelling in self._exact:
                return [self._exact[spelling]]
        path = os.path.normpath(unescape_cell(text).replace("\\", "/")).replace(os.sep, "/")
        if self._dataset.root is not None:
            source = Path(self._dataset.root)
            path = path.removeprefix(f"{source.as_posix()}/")
            if Path(path).is_absolute():
                path = (Path(path).parent.resolve() / Path(path).name).as_posix()
                path = path.removeprefix(f"{source.as_posix()}/")
            elif _loose(path) not in self._by_tail:
                path = f"/{path}".rpartition(f"/{source.name}/")[2].removeprefix("/")
        return [self._exact[path]] if path in self._exact else self._by_tail.get(_loose(path), [])

    @cached_property
    def _parent(self) -> "_KeyFinder | None":
        parent = self._dataset.parent()
        return None if parent is None else _KeyFinder(parent)

    @cached_property
    def _twins(self) -> dict[int, int]:
        """Our row for each of the parent's that has its bytes."""
        assert self._parent is not None
        ours = first_equal(self._parent._dataset.vector_keys(), self._dataset.vector_keys())
        return {theirs: row for theirs, row in enumerate(ours.tolist()) if row >= 0}

    @cached_property
    def _by_tail(self) -> dict[str, list[int]]:
        by_tail = defaultdict(list)
        for number, key in enumerate(self._keys):
            parts = _loose(key).split("/")
            for start in range(len(parts)):
                by_tail["/".join(parts[start:])].append(number)
        return dict(by_tail)
