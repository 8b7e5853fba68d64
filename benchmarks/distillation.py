"""The accuracy and the cost of distillation, on EuroSAT and CamVid.

--data holds eurosat/{labelled,pool,test} and camvid/{train,test}; its other images are the gallery's rest.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

import numpy as np

from embedstore import Store
from harness import best_time, image_files, peak_gflops, run_command, timed
from retrieval import transfer_set
from transfer_engine import Bundle, Recipe, distill, predict
from turtle_engine import discover

RETRIEVED = 1000
CAMVID_FRAMES, CAMVID_VOID = 40, 11


class Benchmark:
    def __init__(self, options, work):
        self.options, self.work, self.store = options, work, Store(options.store)
        self.eurosat = {part: options.data / "eurosat" / part for part in ("labelled", "pool", "test")}

    def score(self, title, seeds, figure="accuracy", recipe=None, **data):
        data = {"labelled": self.eurosat["labelled"], "test": self.eurosat["test"]} | data
        bundles = [
            distill(self.work / "model", recipe=Recipe(seed=seed, **recipe or {}), store=self.store, **data)
            for seed in range(min(seeds, self.options.seeds))
        ]
        ours, theirs = ([100 * b.metrics[prefix + figure] for b in bundles] for prefix in ("", "teacher_"))
        seconds = np.mean([sum(stage["seconds"] for stage in bundle.stages) for bundle in bundles])
        print(
            f"{title}: {np.mean(ours):.1f} {np.round(ours, 1)}, teacher {np.mean(theirs):.1f}, "
            f"{seconds:.0f} s of training",
            flush=True,
        )

    def cold(self):
        """The whole command on an empty store, and then its model against the teacher's speed."""
        paths, out = self.eurosat, self.work / "cold"
        data = "--labelled", paths["labelled"], "--transfer", paths["pool"], "--test", paths["test"]
        seconds, megabytes = run_command(self.work, "distill", *data, "--out", out)
        metrics = Bundle.open(out).metrics
        print(f"cold: {seconds / 60:.1f} minutes, {megabytes:,.0f} MB; {metrics}", flush=True)

        images = len(image_files(paths["test"]))
        student = best_time(lambda: predict(out, paths["test"], store=self.store))
        teacher = timed(lambda: Store(self.work / "empty").embed(paths["test"]))[1]
        print(
            f"from files: {images / student:,.0f} images/s against the teacher's {images / teacher:.1f}: "
            f"{teacher / student:.0f}x"
        )
        command = run_command(self.work, "predict", out, paths["test"], "--out", "labels.csv")[0]
        print(f"`predict` on {images:,} images: {command:.2f} s", flush=True)

    def methods(self):
        pool = self.eurosat["pool"]
        self.score("task", 3, transfer=pool)
        for method in ("scratch", "finetune"):
            self.score(method, 3, recipe={"method": method})
        for method in ("agnostic-image", "agnostic-contrastive"):
            self.score(method, 1, recipe={"method": method}, transfer=pool)

    def more_methods(self):
        pool = self.eurosat["pool"]
        self.score("task, from random weights", 1, recipe={"pretrained": False}, transfer=pool)
        resnet = {"pretrained": False, "student": "resnet10t", "epochs": 16}
        self.score("task, resnet10t from random weights", 1, recipe=resnet, transfer=pool)
        self.score(
            "agnostic-patch, 1 view", 1, recipe={"method": "agnostic-patch", "views": 1}, transfer=pool
        )

    def retrieval(self):
        """The pool is hidden among all the other images."""
        others = [
            folder
            for folder in sorted(self.options.data.iterdir())
            if folder.name in ("cifar100", "flowers", "office31")
        ]
        files = [file for folder in (self.eurosat["pool"], *others) for file in image_files(folder)]
        (listed := self.work / "gallery.txt").write_text("\n".join(map(str, files)))
        gallery = self.store.embed(listed, "dinov2-s")
        for method in ("balanced", "random"):
            drawn = transfer_set(
                self.eurosat["labelled"],
                gallery,
                RETRIEVED,
                method,
                method=method,
                exclude=self.eurosat["test"],
                store=self.store,
            ).dataset
            share = np.mean(["eurosat" in key for key in drawn.keys])
            title = f"{method}, {share:.0%} EuroSAT of {len(gallery):,}"
            self.score(title, 3, recipe={"views": 4, "epochs": 30}, transfer=drawn)
            self.score(
                "  from random weights",
                1,
                recipe={"views": 4, "epochs": 90, "pretrained": False},
                transfer=drawn,
            )

    def no_labels(self):
        run = discover(self.eurosat["pool"], self.work / "run", n_clusters=10, store=self.store)
        self.score("from a run", 1, labelled=None, from_run=run)

    def camvid(self):
        root, labelled = self.options.data / "camvid", self.work / "camvid-labelled"
        frames = image_files(root / "train" / "images")
        for part in ("images", "masks"):
            (labelled / part).mkdir(parents=True)
        for frame in (frames[n] for n in np.linspace(0, len(frames) - 1, CAMVID_FRAMES).astype(int)):
            shutil.copy(frame, labelled / "images")
            shutil.copy(root / "train" / "masks" / f"{frame.stem}.png", labelled / "masks")
        data = {"labelled": labelled, "test": root / "test", "void": CAMVID_VOID}
        self.score("CamVid, task", 1, "mean_iou", transfer=root / "train", **data)
        for method in ("scratch", "finetune"):
            self.score(f"CamVid, {method}", 1, "mean_iou", {"method": method}, **data)


def main():
    parts = ["cold", "methods", "more_methods", "retrieval", "no_labels", "camvid"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=lambda path: Path(path).absolute(), required=True)
    parser.add_argument("--store", required=True, help="keeps the vectors between runs")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seeds", type=int, default=3, help="at most")
    options = parser.parse_args()
    print(f"Machine: {peak_gflops():.0f} GFLOP/s", flush=True)
    for part in options.parts:
        with tempfile.TemporaryDirectory() as work:
            getattr(Benchmark(options, Path(work)), part)()


if __name__ == "__main__":
    main()
