"""Precision and recall of `dedup` on planted copies, for each folder of images.

A third of the images get one copy each. A pair that was not planted counts as wrong, though it may be a true
duplicate of the set's own, unless its bytes are equal.
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from embedstore import Store
from harness import image_files, timed
from retrieval import dedup


def plant(image, kind, rng, path):
    if kind == "resized":
        image = image.resize(
            [round(side * rng.uniform(0.5, 0.8)) for side in image.size], Image.Resampling.BILINEAR
        )
    elif kind == "cropped":
        image = image.crop(
            tuple((rng.uniform(0, 0.08, 4) * [1, 1, -1, -1] + [0, 0, 1, 1]) * (image.size * 2))
        )
    image.save(path, quality=int(rng.integers(50, 90)) if kind == "re-saved" else 90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--images", type=int, default=900)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--store", help="keeps the vectors between runs")
    options, kinds = parser.parse_args(), ["re-saved", "resized", "cropped"]
    for source in options.folders:
        with tempfile.TemporaryDirectory() as scratch:
            rng, folder = np.random.default_rng(options.seed), Path(scratch, "in")
            distinct = {
                file.read_bytes(): file for file in rng.permutation(image_files(source))[: options.images]
            }
            folder.mkdir()
            for number, (data, file) in enumerate(distinct.items()):
                (folder / f"{number}_original{file.suffix}").write_bytes(data)
                if number % 3 == 0:
                    kind = kinds[number // 3 % 3]
                    plant(Image.open(file).convert("RGB"), kind, rng, folder / f"{number}_{kind}.jpg")
            store = Store(options.store or Path(scratch, "store"))
            dataset = store.embed(folder, "dinov2-s")
            for vectors_only in (False, True):
                result, seconds = timed(lambda: dedup(dataset, vectors_only=vectors_only, store=store))  # noqa: B023
                pairs = [pair for group in result.groups for pair in itertools.combinations(group, 2)]
                right = [a + b for a, b in pairs if a.partition("_")[0] == b.partition("_")[0]]
                recalls = {
                    k: sum(k in pair for pair in right) / sum(k in key for key in dataset.keys) for k in kinds
                }
                print(
                    f"{source.name}, {len(dataset):,} images, {result.method}: {seconds:.1f} s, precision "
                    f"{len(right) / max(len(pairs), 1):.3f}, recall",
                    ", ".join(f"{kind} {recall:.2f}" for kind, recall in recalls.items()),
                    flush=True,
                )


if __name__ == "__main__":
    main()
