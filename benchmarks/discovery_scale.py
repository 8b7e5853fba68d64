"""Label discovery at the size of ImageNet, on synthetic float16 features in memory-mapped files.

    python benchmarks/discovery_scale.py --rows 1280000 --clusters 1000 --dir SCRATCH

Prints the seconds of each stage, the accuracy, and the peak memory beyond the mapped files (Linux only).
The files take 4.6 kB a row and are deleted afterwards. Accuracy here shows only that the solver
works at this size: the classes are Gaussian, which real ones are not.
"""

import argparse
import re
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from embedstore.devices import resolve_device
from embedstore.progress import Progress
from turtle_engine import Turtle
from turtle_engine.metrics import clustering_accuracy

WIDTHS = (768, 1536)
LATENT_WIDTH = 128
CLASSES_PER_FAMILY = 10
BLOCK_ROWS = 16_384


def write_features(folder: Path, n_rows: int, n_classes: int) -> tuple[list[np.ndarray], np.ndarray]:
    """Families of look-alike classes, of sizes that differ twofold, seen through two noisy linear maps."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator)

    family = torch.arange(n_classes) // CLASSES_PER_FAMILY
    centres = 0.6 * normal(n_classes, LATENT_WIDTH)[family] + 0.6 * normal(n_classes, LATENT_WIDTH)
    shares = 1 + torch.rand(n_classes, generator=generator)
    classes = torch.multinomial(shares, n_rows, replacement=True, generator=generator)
    maps = [normal(LATENT_WIDTH, width) / LATENT_WIDTH**0.5 for width in WIDTHS]
    paths = [folder / f"{width}.float16" for width in WIDTHS]
    for block in classes.split(BLOCK_ROWS):
        latent = centres[block] + normal(len(block), LATENT_WIDTH)
        for path, linear_map in zip(paths, maps, strict=True):
            with path.open("ab") as file:
                file.write((latent @ linear_map + normal(len(block), linear_map.shape[1])).half().numpy())
    spaces = [np.memmap(path, np.float16, "r").reshape(n_rows, -1) for path in paths]
    return spaces, classes.numpy()


@contextmanager
def watch_memory() -> Iterator[list[int]]:
    """Collects readings, in bytes, of the memory that no file backs. The peak RSS would count the maps."""
    readings: list[int] = []
    status, stop = Path("/proc/self/status"), threading.Event()

    def watch() -> None:
        while status.exists() and not stop.wait(0.02):
            readings.extend(1024 * int(kb) for kb in re.findall(r"RssAnon:\s*(\d+)", status.read_text()))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield readings
    finally:
        stop.set()
        watcher.join()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=1_280_000)
    parser.add_argument("--clusters", type=int, default=1000)
    parser.add_argument("--device")
    parser.add_argument("--dir", type=Path, help="where to write the features; default: the temporary folder")
    options = parser.parse_args()
    device = resolve_device(options.device)
    print(
        f"{options.rows:,} rows, widths {WIDTHS}, K = {options.clusters}; "
        f"{device}, {torch.get_num_threads()} threads"
    )

    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        spaces, classes = write_features(Path(folder), options.rows, options.clusters)
        start = time.perf_counter()

        def on_progress(progress: Progress) -> None:
            if progress.done == progress.total:
                print(f"{time.perf_counter() - start:8.1f} s  {progress.stage}: done", flush=True)

        with watch_memory() as readings:
            fitted = Turtle(options.clusters, random_state=0, device=device, on_progress=on_progress).fit(
                spaces
            )
        print(f"seconds: {time.perf_counter() - start:.1f}")

    print(f"accuracy: {100 * clustering_accuracy(classes, fitted.labels_):.1f}%")
    print(f"structure found: {fitted.structure_.found}")
    if readings:
        print(f"peak memory beyond the mapped files: {max(readings) / 1e9:.2f} GB")
    if device.type == "cuda":
        print(f"peak GPU memory: {torch.cuda.max_memory_allocated(device) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
