"""How much of a transfer set comes from the right folder, when that is hidden among others."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from embedstore import Store
from harness import image_files
from retrieval import transfer_set


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", required=True)
    parser.add_argument("--pool", type=Path, required=True, help="a folder of class folders like the queries")
    parser.add_argument("--others", type=Path, nargs="+", required=True)
    parser.add_argument("--size", type=int, default=2000)
    parser.add_argument("--store", required=True, help="keeps the vectors between runs")
    parser.add_argument("--report")
    options = parser.parse_args()
    files = [file.absolute() for folder in (options.pool, *options.others) for file in image_files(folder)]
    store = Store(options.store)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "gallery.txt").write_text("\n".join(map(str, files)))
        gallery = store.embed(Path(folder, "gallery.txt"), "dinov2-s")
    for method in ("random", "best", "balanced"):
        result = transfer_set(
            options.queries, gallery, options.size, "drawn", method=method, report=options.report, store=store
        )
        drawn = map(Path, result.dataset.keys)
        classes = Counter(file.parent.name for file in drawn if file.is_relative_to(options.pool.absolute()))
        print(
            f"{method}: {classes.total() / result.retrieved:.1%} of {result.retrieved:,} from the pool, in "
            f"{len(gallery):,}; {len(classes)} classes of {min(classes.values())} to {max(classes.values())}"
        )


if __name__ == "__main__":
    main()
