"""Building an index, and extending it when its dataset has grown."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc

from embedstore import DamagedStoreError, Dataset, InputError, Progress, Space, Store
from embedstore.arrays import unit_length
from embedstore.backbones.vocabulary import built_in_vocabulary
from embedstore.store.datasets import find_dataset
from embedstore.store.store import Data, Model
from retrieval.exact import NO_ROW, check_queries, exact_search
from retrieval.indexes import choice
from retrieval.indexes.choice import TRAINING_ROWS_PER_LIST, Choice, choose, parse_memory
from retrieval.indexes.files import Effort, IndexFolder, Record
from retrieval.indexes.index import Index
from retrieval.indexes.library import has_gpu, load_faiss
from retrieval.indexes.tuning import DEPTHS, TRUE_NEIGHBOURS, Trials, tune

DEFAULT_RECALL = 0.95
PART_BYTES = 2**29  # of codes; one part at a time is in memory
ADDED_ROWS = 32_768
TRIAL_QUERIES = max(count for count, _ in DEPTHS.values())
# Beyond these an index is trained anew rather than extended.
MOST_GROWTH, MOST_GONE, MOST_EXTRA_PARTS = 2.0, 0.1, 8

Action = Literal["built", "extended", "kept", "skipped"]


@dataclass(frozen=True)
class IndexSummary:
    """`kind` is FAISS's name for the index, or "exact" where there are too few rows for one.

    Recalls are at 10, on held-out queries. One is 1 where such queries are searched exactly.
    """

    dataset: str
    space: str
    kind: str
    action: Action
    rows: int
    bytes: int
    recall: float
    text_recall: float | None
    efforts: list[Effort]


def build_index(
    data: Data,
    model: Model | None = None,
    *,
    recall: float | None = None,
    memory: str | int | None = None,
    queries: Data | None = None,
    seed: int = 0,
    store: Store | None = None,
) -> IndexSummary:
    """Chooses an index of one space (default: the first) that fits `memory`, and tunes it to `recall`.

    It is tuned on rows of the dataset, or on `queries` if yours will be unlike those. An index that is there
    already is extended, and keeps the settings that are not given.
    """
    store, budget = store or Store(), None if memory is None else parse_memory(memory)
    if recall is not None and not 0 < recall < 1:
        raise InputError(f"--recall must lie between 0 and 1, not {recall}; for 1, use `search --exact`.")
    dataset = store.load(data, model)
    builder = _Builder(store, dataset, dataset.space(), np.random.default_rng(seed))
    return builder.run(recall, budget, None if queries is None else store.load(queries, dataset.space()))


class _Builder:
    def __init__(self, store: Store, dataset: Dataset, space: Space, rng: np.random.Generator) -> None:
        self._store, self._dataset, self._space, self._rng = store, dataset, space, rng
        self._folder, self._vectors = IndexFolder(dataset, space), dataset.vectors(space)
        check_queries(self._vectors, self._vectors, 1)

    def run(self, recall: float | None, memory: int | None, queries: Dataset | None) -> IndexSummary:
        count, content, earlier = len(self._dataset), self._dataset.content([self._space]), None
        if count < choice.FEWEST_ROWS:
            self._folder.delete()
            return self._summary("skipped", None)
        with suppress(DamagedStoreError):
            earlier = self._folder.read(checked=True)
        recall = recall or (earlier.recall_target if earlier else DEFAULT_RECALL)
        memory = earlier.memory if earlier and memory is None else memory
        if earlier and (earlier.content, earlier.recall_target, earlier.memory, None) == (
            content,
            recall,
            memory,
            queries,
        ):
            return self._summary("kept", earlier)

        held_out = np.sort(self._rng.choice(count, min(TRIAL_QUERIES, count // 4), replace=False))
        chosen = choose(count, self._space.shape[0], parse_memory(memory), has_gpu(self._store.device))
        rows = self._surviving_rows(earlier, chosen) if earlier and earlier.memory == memory else None
        if earlier is None or rows is None:
            rows = np.empty(0, np.int64)
            base = Record(
                0, "", chosen.factory, count, 0, self._train(chosen, held_out), [], None, {}, [], 0, None
            )
        else:
            base = earlier

        is_new = np.ones(count, bool)
        is_new[rows[rows != NO_ROW]] = False
        parts = [*base.parts, *self._add(base.trained, np.flatnonzero(is_new), len(rows), chosen)]
        rows = np.concatenate([rows, np.flatnonzero(is_new)])
        mapping = (
            None
            if np.array_equal(rows, np.arange(count))
            else self._folder.add("npy", lambda p: np.save(p, rows))
        )
        index = Index(self._folder, parts, mapping, self._vectors, self._store.device)
        record = replace(
            base,
            version=self._dataset.version,
            content=content,
            ids=len(rows),
            parts=parts,
            rows=mapping,
            files=self._folder.checksums([base.trained, *parts, *filter(None, [mapping])]),
            efforts=self._tune(index, self._read(base.trained), held_out, queries, recall),
            recall_target=recall,
            memory=memory,
        )
        self._folder.commit(record)
        return self._summary("extended" if base is earlier else "built", record)

    def _surviving_rows(self, earlier: Record, chosen: Choice) -> np.ndarray | None:
        """For each id of the earlier index, its row now. None if that index is not worth extending."""
        new, old = self._dataset, find_dataset(self._dataset.layout, self._dataset.name, earlier.version)
        same_codes = earlier.factory.rpartition(",")[2] == chosen.factory.rpartition(",")[2]
        many_parts = len(earlier.parts) > MOST_EXTRA_PARTS + earlier.ids * chosen.code_bytes // PART_BYTES
        if old is None or many_parts or not same_codes or len(new) > MOST_GROWTH * earlier.trained_on:
            return None
        if old.content([self._space]) != earlier.content or old.imports != new.imports or not old.complete:
            return None
        moved = (
            pc.index_in(old.column("key"), new.column("key").combine_chunks()).fill_null(NO_ROW).to_numpy()
        )
        before, after = old.vector_keys(), new.vector_keys()[moved]
        moved = np.where(
            (before.items == after.items).all(axis=1) & (before.views == after.views), moved, NO_ROW
        )
        if earlier.rows is not None:
            rows = np.load(self._folder.path(earlier.rows))
            moved = np.where(rows == NO_ROW, NO_ROW, moved[rows])
        return moved.astype(np.int64) if np.mean(moved == NO_ROW) <= MOST_GONE else None

    def _train(self, chosen: Choice, held_out: np.ndarray) -> str:
        self._store.on_progress(Progress("Training the index", 0, 1))
        faiss, count = load_faiss(), len(self._vectors)
        drawn = self._rng.choice(count, min(count, TRAINING_ROWS_PER_LIST * chosen.lists), replace=False)
        index = faiss.index_factory(self._space.shape[0], chosen.factory, faiss.METRIC_INNER_PRODUCT)
        lists = faiss.downcast_index(faiss.extract_index_ivf(index))
        # FAISS prints a warning where it would like more rows.
        for settings in (lists.cp, *([lists.pq.cp] if hasattr(lists, "pq") else [])):
            settings.min_points_per_centroid, settings.niter = 1, 8
        if has_gpu(self._store.device):
            lists.clustering_index = on_gpu = faiss.index_cpu_to_all_gpus(faiss.IndexFlatIP(lists.d))  # noqa: F841
        index.train(unit_length(self._vectors[np.setdiff1d(drawn, held_out)]))
        self._store.on_progress(Progress("Training the index", 1, 1))
        return self._write(index)

    def _add(self, trained: str, rows: np.ndarray, first_id: int, chosen: Choice) -> list[str]:
        parts, per_part = [], PART_BYTES // (chosen.code_bytes + choice.ID_BYTES)
        for start in range(0, len(rows), per_part):
            index = self._read(trained)
            for at in range(start, min(start + per_part, len(rows)), ADDED_ROWS):
                block = rows[at : min(at + ADDED_ROWS, start + per_part)]
                index.add_with_ids(unit_length(self._vectors[block]), first_id + at + np.arange(len(block)))
                self._store.on_progress(Progress("Indexing", at + len(block), len(rows)))
            parts.append(self._write(index))
        return parts

    def _tune(
        self, index: Index, trained: Any, held_out: np.ndarray, given: Dataset | None, target: float
    ) -> list[Effort]:
        if given is None:
            own = self._rng.permutation(held_out)
            kinds = [("image", self._vectors[own], own)]
        elif len(given) < 20:
            raise InputError(f"--queries needs at least 20 images to tune on, and has {len(given)}.")
        else:
            images = given.vectors()[self._rng.permutation(len(given))[:TRIAL_QUERIES]]
            kinds = [("image", images, np.full(len(images), NO_ROW))]
        with suppress(InputError):  # most spaces have no text tower
            words = self._rng.permutation(built_in_vocabulary())
            texts = [
                ("{}", "a photo of a {}")[number // 2 % 2].format(word) for number, word in enumerate(words)
            ]
            kinds.append(("text", self._store.embed_texts(texts, self._space), np.full(len(texts), NO_ROW)))
        efforts, n_lists = [], load_faiss().extract_index_ivf(trained).nlist
        for done, (kind, queries, own) in enumerate(kinds):
            self._store.on_progress(Progress("Tuning", done, len(kinds)))
            truth = exact_search(queries, self._vectors, TRUE_NEIGHBOURS, device=self._store.device)
            efforts += tune(index, Trials(kind, queries, own, truth), len(self._vectors), n_lists, target)
        self._store.on_progress(Progress("Tuning", len(kinds), len(kinds)))
        return efforts

    def _read(self, file: str) -> Any:
        return load_faiss().read_index(self._folder.path(file))

    def _write(self, index: Any) -> str:
        def write(path: Path) -> None:
            with path.open("wb") as file:  # through Python, so that a full disk is an OSError
                load_faiss().write_index(index, load_faiss().PyCallbackIOWriter(file.write))

        return self._folder.add("faiss", write)

    def _summary(self, action: Action, record: Record | None) -> IndexSummary:
        efforts, backbone = record.efforts if record else [], self._space.backbone
        recalls = {effort.kind: effort.recall for effort in efforts if effort.k == min(DEPTHS)}
        return IndexSummary(
            dataset=self._dataset.name,
            space=self._space.name,
            kind=record.factory if record else "exact",
            action=action,
            rows=len(self._dataset),
            bytes=sum(record.files[part]["bytes"] for part in record.parts) if record else 0,
            recall=recalls.get("image", 1.0),
            text_recall=recalls.get("text", 1.0) if backbone and backbone.library == "open_clip" else None,
            efforts=efforts,
        )
