"""Labelling new images with a run's task encoder."""

from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from safetensors import SafetensorError
from safetensors.numpy import load_file

from embedstore import InputError, Store
from embedstore.io.files import user_path
from embedstore.io.outputs import check_output_file, output_file
from embedstore.io.tables import write_csv
from embedstore.sources.rows import Failure
from embedstore.store.store import Data
from turtle_engine.encoder import TaskEncoder
from turtle_engine.runs.run import MODEL, Run, damaged

_WRITERS = {".parquet": pq.write_table, ".csv": write_csv}


@dataclass(frozen=True)
class Prediction:
    """`labels` is a table like a run's labels.parquet, and `skipped` are the files that it lacks."""

    labels: pa.Table
    skipped: list[Failure]


def predict(
    run: str | Path | Run, data: Data, out: str | Path | None = None, *, store: Store | None = None
) -> Prediction:
    """Labels a folder or dataset, and writes the table to `out` (.parquet or .csv) if that is given.

    The images are embedded in the very spaces that the run was fitted in.
    """
    run, store = Run.open(run), store or Store()
    if out is not None:
        if user_path(out).suffix.lower() not in _WRITERS:
            raise InputError(f"--out must end in .parquet or .csv, and {out} does not.")
        check_output_file(user_path(out))
    try:
        encoder = TaskEncoder.from_tensors(load_file(run.path / MODEL))
    except (FileNotFoundError, SafetensorError, KeyError, ValueError) as error:
        raise damaged(run.path / MODEL) from error

    dataset = store.load(data, run.spaces)
    labels, confidence = encoder.label([dataset.vectors(space) for space in run.spaces], store.device)
    table = run.label_table(dataset.column("key"), labels, confidence)
    if out is not None:
        with output_file(user_path(out)) as draft:
            _WRITERS[user_path(out).suffix.lower()](table, draft)
    return Prediction(table, dataset.failures)
