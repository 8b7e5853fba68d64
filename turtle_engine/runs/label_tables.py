"""The table of labels that a run or a model gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from embedstore import InputError
from embedstore.io.files import user_path
from embedstore.io.outputs import check_output_file, output_file
from embedstore.io.tables import write_csv
from embedstore.sources.rows import Failure

_WRITERS = {".parquet": pq.write_table, ".csv": write_csv}


@dataclass(frozen=True)
class Prediction:
    """`labels` is a table like a run's labels.parquet, and `skipped` are the files that it lacks."""

    labels: pa.Table
    skipped: list[Failure]


def label_table(
    names: Sequence[str],
    name_sources: Sequence[str],
    keys: pa.ChunkedArray,
    labels: np.ndarray,
    confidence: np.ndarray,
) -> pa.Table:
    return pa.table(
        {
            "key": keys,
            "cluster": labels.astype(np.int32),
            "name": pa.array(names).take(labels),
            "confidence": confidence.astype(np.float32),
            "name_source": pa.array(name_sources).take(labels),
        }
    )


def check_table_out(out: str | Path | None) -> None:
    if out is not None:
        if user_path(out).suffix.lower() not in _WRITERS:
            raise InputError(f"--out must end in .parquet or .csv, and {out} does not.")
        check_output_file(user_path(out))


def write_table(table: pa.Table, out: str | Path | None) -> None:
    if out is not None:
        with output_file(user_path(out)) as draft:
            _WRITERS[user_path(out).suffix.lower()](table, draft)
