"""Wall time and peak memory of whole commands on cached vectors, at two sizes ten times apart."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

WIDTHS = {"first": 512, "second": 384}
CLASSES = 20


def run(folder, command):
    start = time.perf_counter()
    environment = os.environ | {"EMBEDSTORE_HOME": str(folder / "store")}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(
        [sys.executable, "-m", "cli", *command.split()], cwd=folder, env=environment, **quiet
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"embedstore {command} failed")
    print(
        f"{time.perf_counter() - start:7.2f} s {usage.ru_maxrss / 1024:7.0f} MB  embedstore {command}",
        flush=True,
    )


def save_spaces(folder, name, rows):
    rng = np.random.default_rng(0)
    classes = rng.integers(0, CLASSES, rows)
    for space, width in WIDTHS.items():
        centres = rng.normal(scale=0.4, size=(CLASSES, width))
        with (folder / f"{space}.npy").open("wb") as file:
            np.lib.format.write_array_header_1_0(
                file, {"descr": "<f2", "fortran_order": False, "shape": (rows, width)}
            )
            for block in np.array_split(classes, rows // 1000 + 1):  # a child's peak memory starts at ours
                file.write((centres[block] + rng.normal(size=(len(block), width))).astype("<f2").data)
    (folder / f"{name}.csv").write_text(
        "key,label\n" + "".join(f"{row},{c}\n" for row, c in enumerate(classes))
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        run(folder, "--help")
        for rows in (options.rows, 10 * options.rows):
            name = f"rows{rows}"
            save_spaces(folder, name, rows)
            for space in WIDTHS:
                run(folder, f"import {space}.npy --name {name} --space {space}")
            run(folder, f"discover {name} -k {CLASSES} --out run")
            run(folder, f"predict run {name} --out labels.parquet")
            run(folder, f"evaluate run --labels {name}.csv")
            run(folder, f"export {name} --out vectors.parquet")
        run(folder, "verify")


if __name__ == "__main__":
    main()
