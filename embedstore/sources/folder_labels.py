"""Folders' names as the labels of the images that have none of their own."""

import pyarrow as pa
import pyarrow.compute as pc

from embedstore.sources.rows import LABEL_FOLDER


def overruled_folders(scan: pa.Table | None) -> set[str]:
    """The folders that are no class, since a sidecar gives one of their images another label."""
    if scan is None or LABEL_FOLDER not in scan.column_names:
        return set()
    labelled = scan.select(["label", LABEL_FOLDER]).drop_null()
    folders = labelled[LABEL_FOLDER]
    return set(folders.filter(pc.not_equal(labelled["label"], _names(folders))).unique().to_pylist())


def with_folder_labels(scan: pa.Table, overruled: set[str]) -> pa.Table:
    if LABEL_FOLDER not in scan.column_names:
        return scan
    folders = scan[LABEL_FOLDER]
    classes = pa.array(set(folders.unique().to_pylist()) - overruled, pa.string())
    names = _names(classes).take(pc.index_in(folders, classes))
    return scan.set_column(scan.column_names.index("label"), "label", pc.coalesce(scan["label"], names))


def _names(folders: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    return pc.replace_substring_regex(folders, "(?s)^.*/", "")
