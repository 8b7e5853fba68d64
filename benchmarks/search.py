"""Retrieval on a file of vectors, such as patch_tokens.py makes. 5,000 rows are kept out as queries.

Two parts need `pip install autofaiss lancedb`. Each peer gets the least effort that reaches the recall.
"""

import argparse
import logging
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from embedstore import Store
from embedstore.arrays import blocks_of, unit_length
from harness import best_time, peak_gflops, run_command, timed
from retrieval import Searcher, build_index, exact_search
from retrieval.indexes.library import load_faiss

K, RECALL, QUERIES = 10, 0.95, 1000


class Bench:
    def __init__(self, folder, file):
        self.folder, self.store, rows = folder, Store(folder / "store"), np.load(file)
        asked = np.random.default_rng(0).choice(len(rows), 5000, replace=False)
        self.rows, self.queries = np.delete(rows, asked, axis=0), unit_length(rows[asked[:QUERIES]])
        for name, array in {"web": self.rows, "task": rows[asked]}.items():
            np.save(folder / "rows.npy", array)
            self.store.import_vectors(folder / "rows.npy", name=name, space="net")
        self.truth = exact_search(self.queries, self.rows, K)
        print(
            f"{len(self.rows):,} rows x {self.rows.shape[1]}; products run at {peak_gflops():,.0f} GFLOP/s",
            flush=True,
        )

    def recall(self, found):
        """A row that ties with the kth counts."""
        scores = np.vecdot(unit_length(self.rows[found]), self.queries[: len(found), None])
        return np.mean((found >= 0) & (scores >= self.truth.scores[: len(found), -1:] - 1e-5))

    def exact(self):
        flat, vectors = load_faiss().IndexFlatIP(self.rows.shape[1]), self.store.dataset("web").vectors()
        flat.add(unit_length(self.rows))
        peer = best_time(lambda: flat.search(self.queries, K))
        ours = best_time(lambda: exact_search(self.queries, vectors, K))
        gap = np.abs(flat.search(self.queries, K)[0] - self.truth.scores).max()
        print(f"exact: {ours:.2f} s, FAISS flat {peer:.2f} s: {peer / ours:.2f}x; largest gap {gap:.0e}")

    def index(self):
        summary, seconds = timed(lambda: build_index("web", store=self.store))
        searcher, self.memory = Searcher("web", store=self.store), summary.bytes
        self.report(
            f"Embedstore {summary.kind}", seconds, summary.bytes, lambda q: searcher.nearest(q, K).rows
        )
        print(f"  it measured a recall of {summary.recall:.3f}; {summary.efforts[0]}")

    def report(self, title, build_seconds, size, search, count=QUERIES):
        batch = best_time(lambda: search(self.queries[:count]))
        single = np.median([timed(lambda: search(query[None]))[1] for query in self.queries[:100]])  # noqa: B023
        print(
            f"{title}: built in {build_seconds:.0f} s, {size / 1e6:.0f} MB, recall "
            f"{self.recall(search(self.queries[:count])):.3f}, {count / batch:,.0f} queries/s, "
            f"one in {1000 * single:.2f} ms",
            flush=True,
        )

    def least_effort(self, searches, count=QUERIES):
        """The quickest of those that reach the recall, or else the most accurate."""
        tried, queries = {}, self.queries[:count]
        for name, search in searches.items():
            found, seconds = timed(partial(search, queries))
            tried[name] = self.recall(found), seconds
        return max(tried, key=lambda name: (min(tried[name][0], RECALL), -tried[name][1]))

    def autofaiss(self):
        """At the size of our index. Its own search has no re-ranking, so it gets ours as well as none."""
        faiss = load_faiss()
        from autofaiss import build_index as build

        matrix = faiss.OPQMatrix  # autofaiss passes it keywords, which FAISS no longer takes
        faiss.OPQMatrix = lambda d, M, d2: matrix(d, M, d2)

        settings = {"max_index_memory_usage": f"{self.memory // 2**20}MB", "current_memory_available": "12G"}
        (index, about), seconds = timed(
            lambda: build(unit_length(self.rows), save_on_disk=False, verbose=logging.ERROR, **settings)
        )

        def searching(lists, candidates):
            def search(queries):
                faiss.ParameterSpace().set_index_parameters(index, f"nprobe={lists},efSearch={2 * lists}")
                found = index.search(queries, candidates)[1]
                if candidates == K:
                    return found
                scores = np.vecdot(unit_length(self.rows[found]), queries[:, None])
                return np.take_along_axis(found, np.argsort(-scores)[:, :K], 1)

            return search

        for title, counts in {"as it is": [K], "re-ranked": [20, 40, 80]}.items():
            searches = {
                (lists, c): searching(lists, c) for lists in (4, 8, 12, 16, 24, 32, 64, 128) for c in counts
            }
            chosen = self.least_effort(searches)
            self.report(
                f"autofaiss {about['index_key']} {title} {chosen}",
                seconds,
                about["size in bytes"],
                searches[chosen],
            )

    def lancedb(self):
        import lancedb.index

        width = self.rows.shape[1]
        vectors = pa.FixedSizeListArray.from_arrays(unit_length(self.rows).ravel(), width)
        data = pa.table({"id": np.arange(len(self.rows)), "vector": vectors})
        table = lancedb.connect(self.folder / "lance").create_table("web", data)
        settings = lancedb.index.IvfPq(distance_type="dot", num_sub_vectors=width // 4)
        seconds = timed(lambda: table.create_index("vector", config=settings))[1]

        def searching(lists, factor):
            def search(queries):
                asked = table.search(list(queries)).distance_type("dot").nprobes(lists).refine_factor(factor)
                found = asked.limit(K).select(["id", "_distance"]).to_arrow()
                return (
                    (found.sort_by("query_index") if len(queries) > 1 else found)["id"]
                    .to_numpy()
                    .reshape(-1, K)
                )

            return search

        searches = {
            (lists, factor): searching(lists, factor) for lists in (2, 3, 4, 8, 16, 32) for factor in (2, 4)
        }
        chosen = self.least_effort(searches, 300)
        size = sum(file.stat().st_size for file in self.folder.glob("lance/*/_indices/*/*"))
        self.report(f"LanceDB IVF_PQ {chosen}", seconds, size, searches[chosen], 300)

    def commands(self):
        self.run(
            "transfer-set --queries task --gallery web --size 150000 --name set",
            "dedup web",
            "search web --key 7",
        )

    def tenfold(self):
        """Synthetic: ten copies of the rows, each with noise of its own, which keep their distribution."""
        rng, (count, width) = np.random.default_rng(0), self.rows.shape
        noise = np.float16(rng.normal(0, 0.3 * self.rows[:9999].astype(float).std(), (100_003, width)))
        large = np.lib.format.open_memmap(self.folder / "rows.npy", "w+", np.float16, (10 * count, width))
        for block in blocks_of(large):
            rows = np.arange(block.start, block.stop)
            large[block] = self.rows[rows % count] + noise[rows % len(noise)]
        del large
        self.run(
            "import rows.npy --name large --space net",
            "index large",
            "search large --queries task --out hits.parquet",
        )

    def run(self, *commands):
        for command in commands:
            seconds, megabytes = run_command(self.folder, *command.split())
            print(f"{seconds:7.1f} s {megabytes:6.0f} MB  embedstore {command}", flush=True)


def main():
    parts = ["exact", "index", "commands", "autofaiss", "lancedb", "tenfold"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("vectors", type=Path)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts[:3], help="autofaiss needs index")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), options.vectors)
        for part in options.parts:
            getattr(bench, part)()


if __name__ == "__main__":
    main()
