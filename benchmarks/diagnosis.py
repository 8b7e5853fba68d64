"""The whole `diagnose` command, with both default models, on an empty store."""

import argparse
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np

from harness import image_files, peak_gflops, run_command


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="a folder of class folders")
    parser.add_argument("--images", type=int, default=256)
    options = parser.parse_args()
    print(f"Machine: {peak_gflops():.0f} GFLOP/s")
    with tempfile.TemporaryDirectory() as work:
        for file in np.random.default_rng(0).permutation(image_files(options.data))[: options.images]:
            (folder := Path(work, "images", file.parent.name)).mkdir(parents=True, exist_ok=True)
            shutil.copy(file, folder)
        seconds, megabytes = run_command(work, "diagnose", "images", "--images", options.images)
        advice = json.loads(Path(work, "diagnosis", "diagnosis.json").read_bytes())["advice"]
    print(f"{seconds:.0f} s, {megabytes:,.0f} MB. {advice}")


if __name__ == "__main__":
    main()
