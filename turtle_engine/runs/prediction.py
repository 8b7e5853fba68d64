"""Labelling new images with a run's task encoder."""

from pathlib import Path

from embedstore import Store
from embedstore.store.store import Data
from turtle_engine.runs.label_tables import Prediction, check_table_out, write_table
from turtle_engine.runs.run import Run


def predict(
    run: str | Path | Run, data: Data, out: str | Path | None = None, *, store: Store | None = None
) -> Prediction:
    """Labels a folder or dataset, and writes the table to `out` (.parquet or .csv) if that is given.

    The images are embedded in the very spaces that the run was fitted in.
    """
    run, store = Run.open(run), store or Store()
    check_table_out(out)
    encoder = run.encoder()
    dataset = store.load(data, run.spaces)
    labels, confidence = encoder.label([dataset.vectors(space) for space in run.spaces], store.device)
    table = run.label_table(dataset.column("key"), labels, confidence)
    write_table(table, out)
    return Prediction(table, dataset.failures)
