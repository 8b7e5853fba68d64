"""The caption, class and JSON files that lie beside an image."""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from embedstore.io.user_tables import heading
from embedstore.sources.rows import (
    BLOCK_ROWS,
    CAPTION_HEADINGS,
    Failure,
    from_records,
    parse_record,
    stack,
    user_columns,
)

SIDECAR_SUFFIXES = ("txt", "cls", "json")
SIDECAR_SCHEMA = pa.schema(
    dict.fromkeys(["stem", "suffix", "text", "name", "failure"], pa.string()) | {"sample": pa.int64()}
)
MAX_SIDECAR_BYTES = 2**20  # all of a part's sidecars are in memory at once
MAX_SIDECAR_COLUMNS = 200

_LABEL_HEADINGS = [{"label"}]
_NEVER_FOLDED = {"url", "status"}.union(*_LABEL_HEADINGS, *CAPTION_HEADINGS)


class Joined(NamedTuple):
    """`label_lost` marks the images whose label may be in one of the `failures`."""

    columns: pa.Table | None
    label_lost: np.ndarray
    failures: list[Failure]


def sample_of(path: str) -> str:
    """The path up to the first dot of its last part."""
    dot = path.find(".", path.rfind("/") + 1)
    return path if dot < 0 else path[:dot]


def sidecar_text(suffix: str, data: bytes) -> tuple[str | None, str | None]:
    """The text, or else the reason why it cannot be used."""
    try:
        text = data.decode("utf-8-sig")
        if suffix == "json":
            json.loads(text.strip() or "{}")
    except UnicodeDecodeError:
        return None, "it is not UTF-8 text"
    except (ValueError, RecursionError) as error:
        return None, f"it is not valid JSON ({error})"
    return text.strip(), None


def join_sidecars(names: pa.ChunkedArray, samples: Sequence[int], sidecars: pa.Table) -> Joined:
    """A row for each of `names`. An image whose name is repeated takes only the files of its own sample."""
    if not len(sidecars) or not len(names):
        return Joined(None, np.zeros(len(names), bool), [])
    # a.b.jpg goes with a.b.txt, or else, by WebDataset's rule of the first dot, with a.txt.
    stems = [pc.replace_substring_regex(names, ending, "") for ending in (r"\.[^./]*$", r"\.[^/]*$")]
    codes = names.combine_chunks().dictionary_encode().indices.to_numpy()
    if (repeated := np.bincount(codes)[codes] > 1).any():
        stems = [pc.if_else(repeated, _within(stem, pa.array(samples)), stem) for stem in stems]
        numbered = sidecars.set_column(0, "stem", _within(sidecars["stem"], sidecars["sample"]))
        sidecars = pa.concat_tables([sidecars, numbered])
    texts, bad, failures = {}, {}, list[Failure]()
    for suffix in SIDECAR_SUFFIXES:
        found = sidecars.filter(pc.equal(sidecars["suffix"], suffix))
        rows = pc.coalesce(*(pc.index_in(stem, found["stem"].combine_chunks()) for stem in stems))
        texts[suffix] = found["text"].take(rows)
        bad[suffix] = found["failure"].take(rows).is_valid().to_numpy()
        unusable = found.select(["name", "failure"]).take(pc.unique(rows.filter(bad[suffix])))
        failures += map(Failure, *unusable.to_pydict().values())
    blocks = pa.table(texts).to_batches(BLOCK_ROWS)
    table = stack([_describe(block.to_pylist()) for block in blocks if len(block)])
    if "label" in table.column_names:  # a .cls outranks the JSON, even if it cannot be read
        labels = pc.if_else(bad["cls"], None, table["label"])
        table = table.set_column(table.column_names.index("label"), "label", labels)
    filled = [name for name in table.column_names if table[name].null_count < len(table)]
    return Joined(table.select(filled), bad["cls"] | bad["json"], failures)


def _within(stems: pa.ChunkedArray, samples: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(stems, samples.cast(pa.string()), "\0")


def _describe(samples: list[dict[str, str | None]]) -> pa.Table:
    records = [_json_record(sample["json"]) for sample in samples]
    if len({name for record in records for name in record}) > MAX_SIDECAR_COLUMNS:
        records = [
            {name: value for name, value in record.items() if heading(name) in _NEVER_FOLDED}
            | {"json": sample["json"]}
            for record, sample in zip(records, samples, strict=True)
        ]
    for record, sample in zip(records, samples, strict=True):
        record.setdefault("json", None)  # so that a block with no sidecars still has its rows
        record |= {
            name: sample[suffix] for name, suffix in (("caption", "txt"), ("label", "cls")) if sample[suffix]
        }
    return user_columns(from_records(records), _LABEL_HEADINGS)


def _json_record(text: str | None) -> dict[str, Any]:
    try:
        record = parse_record(text or "{}", _LABEL_HEADINGS)
    except RecursionError:
        record = None
    return record if isinstance(record, dict) else {"json": text}
