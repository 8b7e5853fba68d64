"""Saving a search's hits: as a table, a contact sheet, or the images themselves."""

import itertools
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embedstore import Dataset, InputError
from embedstore.exchange.image_files import ImageCopier
from embedstore.io.outputs import check_output_file, check_output_folder, output_file, output_folder
from embedstore.io.tables import write_csv
from embedstore.progress import OnProgress
from embedstore.reports.thumbnails import thumbnail, thumbnails
from embedstore.sources.rows import Failure
from retrieval.queries import Queries
from retrieval.sheets import MAX_STRIPS, MAX_TILES, Sheet, Strip, Tile

OUTPUT_KIND = "hits"

_SUFFIXES = (".parquet", ".csv", ".html")


def check_results_path(out: Path) -> None:
    if out.suffix.lower() in _SUFFIXES:
        check_output_file(out)
    elif not out.suffix or out.is_dir():
        check_output_folder(out, OUTPUT_KIND)
    else:
        raise InputError(f"--out must end in .parquet, .csv or .html, or be a folder; {out} is neither.")


def save_results(
    out: Path,
    dataset: Dataset,
    groups: Sequence[Queries],
    hits: pa.Table,
    rows: np.ndarray,
    on_progress: OnProgress,
) -> list[Failure]:
    """Returns the images that could not be copied."""
    if (suffix := out.suffix.lower()) not in _SUFFIXES:
        copier = ImageCopier(dataset, rows.tolist(), hits, on_progress)
        with output_folder(out, OUTPUT_KIND) as folder:
            copier.to_folder(folder)
        return copier.skipped
    with output_file(out) as draft:
        if suffix == ".html":
            draft.write_text(_contact_sheet(dataset, groups, hits, rows).html(), encoding="utf-8")
        else:
            (write_csv if suffix == ".csv" else pq.write_table)(hits, draft)
    return []


def _contact_sheet(dataset: Dataset, groups: Sequence[Queries], hits: pa.Table, rows: np.ndarray) -> Sheet:
    count = sum(len(group.names) for group in groups)
    asked = list(itertools.islice(((g, at) for g in groups for at in range(len(g.names))), MAX_STRIPS))
    k = len(hits) // max(count, 1)
    shown = min(k, MAX_TILES // max(len(asked), 1))
    pictures = thumbnails(dataset, rows.reshape(count, k)[: len(asked), :shown].ravel().tolist())
    strips = []
    for number, (group, position) in enumerate(asked):
        name, places = group.names[position].as_py(), slice(number * k, number * k + shown)
        lead = group.picture and Tile(thumbnail(partial(group.picture, position)), name, "query")
        tiles = [
            Tile(pictures[row], hit["key"], f"{hit['score']:.3f}")
            for row, hit in zip(rows[places].tolist(), hits[places].to_pylist(), strict=True)
        ]
        strips.append(Strip(name if lead else f"“{name}”", lead, tiles, k - shown))
    subtitle = f"By cosine in {dataset.space().name}, among {len(dataset):,} images"
    return Sheet("search", f"Nearest images in {dataset.name}", subtitle, strips, count - len(asked))
