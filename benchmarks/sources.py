"""Everything but the model: a first run and a rerun of the command, at three sizes ten times apart."""

import argparse
import tempfile
import time
from pathlib import Path

from embedstore.io.places import SETTLE_SECONDS
from harness import cheap_jpegs, run_command, tiny_model, write_folder, write_tars


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, nargs="+", default=[2000, 20_000, 200_000])
    writers = {"files": write_folder, "tars": lambda folder, files: write_tars(folder, files, 10_000)}
    for count in parser.parse_args().images:
        for kind, write in writers.items():
            with tempfile.TemporaryDirectory() as scratch:
                folder = Path(scratch)
                write(folder / "in", cheap_jpegs(count, (32, 32)))
                command = ["embed", "in", "-m", tiny_model(folder)]
                time.sleep(SETTLE_SECONDS)
                first, again = (run_command(folder, *command) for _ in range(2))
            print(
                f"{count:9,} in {kind:5}: first run {first[0]:6.1f} s {first[1]:5.0f} MB, "
                f"rerun {again[0]:5.2f} s {again[1]:5.0f} MB",
                flush=True,
            )


if __name__ == "__main__":
    main()
