"""Wall time and peak memory of whole commands on cached vectors, at two sizes ten times apart."""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from harness import run_command

WIDTHS = {"first": 512, "second": 384}
CLASSES = 20


def run(folder, command):
    seconds, megabytes = run_command(folder, *command.split())
    print(f"{seconds:7.2f} s {megabytes:7.0f} MB  embedstore {command}", flush=True)


def save_spaces(folder, name, rows):
    rng = np.random.default_rng(0)
    classes = rng.integers(0, CLASSES, rows)
    for space, width in WIDTHS.items():
        centres = rng.normal(scale=0.4, size=(CLASSES, width))
        np.save(folder / f"{space}.npy", np.float16(centres[classes] + rng.normal(size=(rows, width))))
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
