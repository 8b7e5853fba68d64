"""The caption, class and JSON files that lie beside an image."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.sources.rows import BLOCK_ROWS, from_records, stack, user_columns

SIDECAR_SUFFIXES = ("txt", "cls", "json")
SIDECAR_SCHEMA = pa.schema(
    {"stem": pa.string(), "suffix": pa.string(), "text": pa.string(), "sample": pa.int64()}
)
MAX_SIDECAR_BYTES = 2**20
MAX_SIDECAR_COLUMNS = 200


def sample_of(path: str) -> str:
    """The path up to the first dot of its last part."""
    dot = path.find(".", path.rfind("/") + 1)
    return path if dot < 0 else path[:dot]


def sidecar_columns(names: pa.ChunkedArray, samples: Sequence[int], sidecars: pa.Table) -> pa.Table | None:
    """A row for each of `names`. An image whose name is repeated takes only the files of its own sample."""
    if not len(sidecars) or not len(names):
        return None
    # a.b.jpg goes with a.b.txt, or else, by WebDataset's rule of the first dot, with a.txt.
    stems = [pc.replace_substring_regex(names, ending, "") for ending in (r"\.[^./]*$", r"\.[^/]*$")]
    codes = names.combine_chunks().dictionary_encode().indices.to_numpy()
    if (repeated := np.bincount(codes)[codes] > 1).any():
        stems = [pc.if_else(repeated, _within(stem, pa.array(samples)), stem) for stem in stems]
        numbered = sidecars.set_column(0, "stem", _within(sidecars["stem"], sidecars["sample"]))
        sidecars = pa.concat_tables([sidecars, numbered])
    texts = {}
    for suffix in SIDECAR_SUFFIXES:
        found = sidecars.filter(pc.equal(sidecars["suffix"], suffix))
        rows = pc.coalesce(*(pc.index_in(stem, found["stem"].combine_chunks()) for stem in stems))
        texts[suffix] = found["text"].take(rows)
    blocks = pa.table(texts).to_batches(BLOCK_ROWS)
    table = stack([_describe(block.to_pylist()) for block in blocks if len(block)])
    return table.select([name for name in table.column_names if table[name].null_count < len(table)])


def _within(stems: pa.ChunkedArray, samples: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(stems, samples.cast(pa.string()), "\0")


def _describe(samples: list[dict[str, str | None]]) -> pa.Table:
    records = [_json_record(sample["json"]) for sample in samples]
    if len({name for record in records for name in record}) > MAX_SIDECAR_COLUMNS:
        records = [{"json": sample["json"]} for sample in samples]
    for record, sample in zip(records, samples, strict=True):
        record.setdefault("json", None)  # so that a block with no sidecars still has its rows
        record |= {
            name: sample[suffix] for name, suffix in (("caption", "txt"), ("label", "cls")) if sample[suffix]
        }
    return user_columns(from_records(records), label_headings=[{"label"}])


def _json_record(text: str | None) -> dict[str, Any]:
    try:
        record = json.loads(text or "{}")
    except (ValueError, RecursionError):
        record = None
    return record if isinstance(record, dict) else {"json": text}
