"""Retrieving a task's transfer set from a gallery, and recording it as a dataset."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore import Dataset, InputError, Space, Store
from embedstore.exchange.image_files import ImageCopier
from embedstore.io import places
from embedstore.io.files import user_path
from embedstore.io.outputs import check_output_file, check_output_folder, output_file, output_folder
from embedstore.sources.rows import SCHEMA, Failure, made_unique, stack
from embedstore.store.datasets import keys_of
from embedstore.store.keys import first_equal
from embedstore.store.segments import SpaceFolder
from embedstore.store.selections import check_selection_name, publish_selection
from embedstore.store.store import Data, Model
from embedstore.store.vectors import Snapshot
from embedstore.views import spread_crops
from retrieval.duplicates.matching import WORTH_A_LOOK, Matcher, Side
from retrieval.duplicates.pairs import Subset
from retrieval.duplicates.sketches import Sketches
from retrieval.exact import check_queries
from retrieval.filters import matching_rows
from retrieval.transfer.gallery import CROP_AREAS, Candidates, Exclusion, Gate
from retrieval.transfer.report import transfer_sheet
from retrieval.transfer.selection import Drawing, Drawn, fill

METHODS = {"balanced": Drawing.balanced, "best": Drawing.best, "random": Drawing.random}
EXCLUDE_ABOVE = 0.95
MOST_CROPS = 100
OUTPUT_KIND = "transfer set"


@dataclass(frozen=True)
class TransferSet:
    """`duplicates` counts candidates, and `excluded` images, that were passed over."""

    dataset: Dataset
    retrieved: int
    duplicates: int
    excluded: int
    notes: list[str]
    skipped: list[Failure]


def transfer_set(
    queries: Data,
    gallery: Data,
    size: int,
    name: str,
    *,
    method: str = "balanced",
    crops: int = 0,
    exclude: Data | Sequence[Data] = (),
    exclude_above: float = EXCLUDE_ABOVE,
    vectors_only: bool = False,
    include_queries: bool = False,
    where: str | Sequence[str] = (),
    model: Model | None = None,
    out: str | Path | None = None,
    tars: bool = False,
    report: str | Path | None = None,
    seed: int = 0,
    store: Store | None = None,
) -> TransferSet:
    """Draws `size` images or crops that resemble the queries in one space (default: the last).

    Nothing gets in whose cosine to an image of `exclude` is above `exclude_above`, nor, unless
    `vectors_only` is set, whose pixels show it to be a copy of one. Included queries come on top of `size`.
    `out` is a folder for the images, loose or in `tars`, with the report; `report` is a file for it alone.
    """
    store = store or Store()
    _check_settings(size, method, crops, exclude_above, tars and out is None)
    if out is not None:
        check_output_folder(user_path(out), OUTPUT_KIND)
    if report is not None:
        if out is not None:
            raise InputError("--out holds the report already; leave out --report.")
        check_output_file(user_path(report))
    check_selection_name(store.layout, name, is_transfer_set=True)

    whole = store.load(gallery, model)
    space, views = whole.spaces[-1], spread_crops(crops, CROP_AREAS)
    asking = store.load(queries, space)
    excluded = [store.load(data, space) for data in ([exclude] if isinstance(exclude, Data) else exclude)]
    if whole.is_transfer_set or (whole.root is None and (crops or out is not None)):
        kind = "is a transfer set" if whole.is_transfer_set else "was imported as vectors and has no images"
        raise InputError(f"'{whole.name}' {kind}; give the gallery's source as --gallery.")
    pool = replace(whole, spaces=(space,))
    allowed, matching = np.ones(len(pool), bool), matching_rows(pool, where)
    if matching is not None:
        allowed &= np.isin(np.arange(len(pool)), matching)
    store.embed_views(pool, views)
    candidates = Candidates(pool, views)
    asked = asking.vectors()
    check_queries(asked, candidates, 1)

    sides = [Side(d.vectors(), None if d.root is None else Sketches(d, store.on_progress)) for d in excluded]
    exclusion_of = partial(
        Exclusion,
        excluded=sides,
        above=exclude_above,
        matcher=Matcher(WORTH_A_LOOK, store.device, store.on_progress),
        by_pixels=not vectors_only,
    )
    exclusion = exclusion_of(pool, candidates.every_view)
    included = np.arange(len(asking) if include_queries else 0)
    if include_queries:
        included = included[~exclusion_of(asking, [asked]).is_excluded(included)]
    gate = Gate(candidates, exclusion, Subset(asked, included), store.device)
    rows, rng = candidates.of_images(np.flatnonzero(allowed)), np.random.default_rng(seed)
    drawing = Drawing(asked[:], candidates, rows, size, rng, store.device, store.on_progress)
    drawn = fill(METHODS[method](drawing), size, gate.admit)
    if not len(drawn.rows):
        cure = "it has only copies of the queries" if gate.duplicates else "check --where and --exclude"
        raise InputError(f"Nothing in '{pool.name}' is left to draw; {cure}.")

    if not crops:  # which of two equal files is found is a matter of rounding
        keys = pool.vector_keys()
        drawn = drawn._replace(rows=rows[first_equal(keys[drawn.rows], keys[rows])])

    table = _gallery_rows(candidates, asking, drawn)
    if include_queries:
        table = _with_queries(table, asking, included)
    dataset = publish_selection(pool, name, table, _covering(store, table, whole.spaces))
    notes = [f"The gallery ran out after {len(drawn.rows):,} of {size:,}."] * (len(drawn.rows) < size)
    skipped = [
        *asking.failures,
        *pool.failures,
        *(failure for other in excluded for failure in other.failures),
    ]
    result = TransferSet(
        dataset, len(drawn.rows), gate.duplicates, int(exclusion.found.sum()), notes, skipped
    )

    if out is not None or report is not None:
        counts = {
            "retrieved": result.retrieved,
            "duplicates passed over": result.duplicates,
            "excluded": result.excluded,
        }
        html = transfer_sheet(dataset, asking, candidates, drawn, method, counts, notes).html()
        if report is not None:
            with output_file(user_path(report)) as draft:
                draft.write_text(html, encoding="utf-8")
        if out is not None:
            skipped += _write_images(dataset, user_path(out), tars, html, store)
    return result


def _check_settings(size: int, method: str, crops: int, exclude_above: float, tars_alone: bool) -> None:
    if size < 1:
        raise InputError(f"--size must be at least 1, not {size}.")
    if method not in METHODS:
        raise InputError(f"There is no method '{method}'; choose from {', '.join(METHODS)}.")
    if not 0 <= crops <= MOST_CROPS:
        raise InputError(f"--crops must be from 0 to {MOST_CROPS}, not {crops}.")
    if not 0 < exclude_above < 1:
        raise InputError(f"--exclude-above is a cosine between 0 and 1, not {exclude_above}.")
    if tars_alone:
        raise InputError("--tars goes with --out.")


def _gallery_rows(candidates: Candidates, asking: Dataset, drawn: Drawn) -> pa.Table:
    """In the gallery's order, in which their bytes are quickest to read."""
    views, images = np.divmod(drawn.rows, len(candidates.dataset))
    order = np.lexsort((views, images))
    views, images, queries = views[order], images[order], drawn.queries[order]
    blocks, start = [], 0
    for block in candidates.dataset.blocks():
        blocks.append(
            block.take(images[slice(*np.searchsorted(images, [start, start + len(block)]))] - start)
        )
        start += len(block)
    table = pa.concat_tables(blocks)
    added = {
        "query": asking.column("key").take(queries),
        "query_label": asking.column("label").take(queries),
        "distance": np.sqrt(2 - 2 * drawn.scores[order]),
        "draw": order + 1,
        "origin": pa.repeat("gallery", len(table)),
    }
    if candidates.views[0].id:
        keys = pc.binary_join_element_wise(table["key"], pa.array(views + 1).cast(pa.string()), "#crop")
        table = table.set_column(0, "key", keys)
        added["view"] = np.array([view.id for view in candidates.views], np.uint64)[views]
        added["box"] = pa.array([list(view.box) for view in candidates.views]).take(views)
    theirs = [f"source_{name}" if name in added else name for name in table.column_names]
    return pa.table(dict(zip(theirs, table.columns, strict=True)) | added)


def _with_queries(table: pa.Table, asking: Dataset, kept: np.ndarray) -> pa.Table:
    if "view" in asking.schema.names:
        raise InputError(f"The rows of '{asking.name}' are crops, which --include-queries cannot add.")
    rows = asking.table.select(SCHEMA.names).take(kept)
    if asking.root is not None:
        paths = [
            os.fsencode(places.join(asking.root, os.fsdecode(path))) for path in rows["path"].to_pylist()
        ]
        rows = rows.set_column(rows.column_names.index("path"), "path", pa.array(paths, pa.binary()))
    added = {"query": rows["key"], "query_label": rows["label"], "distance": np.zeros(len(rows), np.float32)}
    added |= {"origin": pa.repeat("query", len(rows))}
    added |= {"view": np.zeros(len(rows), np.uint64)} if "view" in table.column_names else {}
    both = stack([table, pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | added)])
    return both.set_column(0, "key", made_unique(both["key"]))


def _covering(store: Store, table: pa.Table, spaces: Sequence[Space]) -> list[Space]:
    keys = keys_of(table)
    return [space for space in spaces if Snapshot(SpaceFolder(store.layout, space)).holds(keys).all()]


def _write_images(dataset: Dataset, out: Path, tars: bool, report: str, store: Store) -> list[Failure]:
    about = dataset.table.select(["key", "label", "caption", "query", "query_label", "distance", "origin"])
    copier = ImageCopier(dataset, range(len(dataset)), about, store.on_progress)
    with output_folder(out, OUTPUT_KIND) as folder:
        (copier.to_tars if tars else copier.to_folder)(folder)
        (folder / "report.html").write_text(report, encoding="utf-8")
    return copier.skipped
