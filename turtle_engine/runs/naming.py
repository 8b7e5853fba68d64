"""Suggesting a name for each cluster with CLIP's text tower."""

from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from embedstore import InputError, Space, Store
from embedstore.arrays import unit_length
from embedstore.io.user_tables import Row, class_name, read_rows, read_text

PROMPTS = (
    "a photo of a {}.",
    "a small, blurred picture of a {}.",
    "this picture shows a {}.",
    "a {} seen from close up.",
    "a snapshot of the {}.",
    "a low-quality image of the {}.",
)
# Beyond this many names one prompt serves, as each costs a pass through the text tower.
ALL_PROMPTS_UP_TO = 300
MAX_NAMES = 50_000
NAME_HEADINGS = {"name", "names", "label", "labels", "class", "classes", "classname", "category"}


def built_in_vocabulary() -> list[str]:
    lines = (files(__package__) / "vocabulary.txt").read_text(encoding="utf-8").splitlines()
    return [
        word for line in lines if line and not line.startswith("#") for word in line.rstrip(",").split(", ")
    ]


def read_names(path: Path) -> list[str]:
    """A table with a `name` column, or one name a line."""

    def is_header(row: Row) -> bool:
        return bool(NAME_HEADINGS.intersection(row.headings))

    rows = read_rows(path, is_header)
    if rows and len(rows[0].cells) == 1 and rows[0].place != read_rows(path, lambda row: True)[0].place:
        raise InputError(
            f"'{rows[0].cells[0]}' in {rows[0].place} could be a name or a header; make the first line: name"
        )
    if rows:
        headings = rows[0].headings
        column = headings.index(
            "name" if "name" in headings else next(h for h in headings if h in NAME_HEADINGS)
        )
        alone = len(headings) == 1  # then a comma is part of a name
        names = [", ".join(filter(None, row.cells)) if alone else row.cell(column) for row in rows[1:]]
    elif path.suffix.lower() in (".csv", ".tsv", ".parquet", ".pq"):
        rows = read_rows(path, lambda row: True)
        if path.suffix.lower().startswith(".p") or any(sum(map(bool, row.cells)) > 1 for row in rows):
            raise InputError(f"No column of {path} is clearly the names; call that column 'name'.")
        names = ["".join(row.cells).strip(";|\t") for row in rows]
    else:
        names = read_text(path).splitlines()
    names = list(dict.fromkeys(filter(None, map(class_name, names))))
    if not 2 <= len(names) <= MAX_NAMES:
        raise InputError(
            f"{path} holds {len(names):,} names; give from 2 to {MAX_NAMES:,}, one on each line."
        )
    return names


def text_space(spaces: Sequence[Space]) -> Space | None:
    """The space to compare with text, if there is one. CLIP's own models come before their relatives."""
    candidates = [space for space in spaces if space.backbone and space.backbone.library == "open_clip"]
    return max(candidates, key=lambda space: space.network.quick_gelu, default=None)


def name_vectors(store: Store, space: Space, names: Sequence[str]) -> np.ndarray:
    """A unit vector for each name: the mean direction of its prompts."""
    prompts = PROMPTS if len(names) <= ALL_PROMPTS_UP_TO else PROMPTS[:1]
    texts = [prompt.format(name.replace("_", " ")) for name in names for prompt in prompts]
    return unit_length(
        unit_length(store.embed_texts(texts, space)).reshape(len(names), len(prompts), -1).mean(1)
    )


def suggest_names(centres: np.ndarray, words: np.ndarray) -> dict[int, int]:
    """A different word for each cluster, as far as the words go."""
    similarity = unit_length(centres) @ words.T
    # Some words lie close to every image, as "photograph" would. Half of that pull is taken off.
    similarity -= 0.5 * similarity.mean(axis=0)
    clusters, chosen = linear_sum_assignment(similarity, maximize=True)
    return dict(zip(clusters.tolist(), chosen.tolist(), strict=True))
