"""The accuracy and the cost of tuning, adaptation and pretraining.

--data holds eurosat/{pool,test} and office31/{amazon,webcam}. --fashion is Fashion-MNIST's folder.
"""

import argparse
import gzip
import json
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import timm
from PIL import Image
from safetensors.torch import save_file

from corruptions import SEEN, UNSEEN, corrupted
from embedstore import Store
from harness import image_files, peak_gflops, run_command, timed
from transfer_engine import (
    AdaptRecipe,
    Bundle,
    PretrainRecipe,
    Recipe,
    TuneRecipe,
    adapt,
    diagnose,
    distill,
    pretrain,
    tune,
)

RESNET = "timm:resnet18.tv_in1k"
SMALL_RESNET = {"layers": [1, 1, 1, 1], "channels": [16, 32, 64, 128], "stem_width": 8, "output_stride": 16}
FASHION = {"unlabelled": 6000, "test": 2000, "labels_each": 10}


def percent(bundle, figure="accuracy"):
    return round(100 * bundle.metrics[figure], 1)


class Benchmark:
    def __init__(self, options, work):
        self.options, self.work, self.store = options, work, Store(options.store)
        self.amazon, self.webcam = (options.data / "office31" / part for part in ("amazon", "webcam"))

    def some_tiles(self, each):
        """A table of so many tiles of each class."""
        folders = sorted((self.options.data / "eurosat" / "pool").iterdir())
        rows = [f"{file},{folder.name}\n" for folder in folders for file in image_files(folder)[:each]]
        (table := self.work / f"tiles-{each}.csv").write_text("path,label\n" + "".join(rows))
        return table

    def compare(self, each, methods, **settings):
        data = {"labelled": self.some_tiles(each), "test": self.options.data / "eurosat" / "test"}
        for method in methods:
            recipe = TuneRecipe(method=method, **settings)
            bundle, seconds = timed(
                partial(
                    tune, self.work / "tuned", model="clip-vit-b32", recipe=recipe, store=self.store, **data
                )
            )
            print(
                f"{method}, {10 * each} labels: {percent(bundle)}, "
                f"linear probe {percent(bundle, 'frozen_accuracy')}, "
                f"{bundle.metrics['trained_parameters']:,} trained of {bundle.metrics.get('parameters')}, "
                f"{seconds:.0f} s",
                flush=True,
            )

    def prompts(self):
        self.compare(100, ["vpt-deep"])

    def tuning_methods(self):
        self.compare(20, ["mlp"])
        self.compare(20, ["vpt-deep", "vpt-shallow", "bias", "adapter", "side", "partial", "full"], epochs=6)

    def proxymix(self):
        recipe = TuneRecipe(method="full", image_size=128)
        source, seconds = timed(
            partial(
                tune,
                self.work / "source",
                labelled=self.amazon,
                model=RESNET,
                recipe=recipe,
                store=self.store,
            )
        )
        print(f"source: {percent(source)} on held-out amazon images, {seconds:.0f} s", flush=True)
        adapted, seconds = timed(
            partial(adapt, source, self.work / "adapted", unlabelled=self.webcam, store=self.store)
        )
        print(
            f"ProxyMix: {percent(adapted, 'source_accuracy')} to {percent(adapted)}, {seconds:.0f} s",
            flush=True,
        )

    def proxymix_features(self):
        """The time is that of the whole command, with the features in the store."""
        for model in (f"{RESNET}@size=128", "clip-vit-b32"):
            for source, target in ((self.amazon, self.webcam), (self.webcam, self.amazon)):
                head = tune(
                    self.work / "head",
                    labelled=source,
                    model=model,
                    recipe=TuneRecipe(method="linear"),
                    store=self.store,
                )
                self.store.embed(target, model)
                arguments = "adapt", head.path, "--unlabelled", target, "--out", "adapted"
                seconds = run_command(self.work, *arguments, store=self.store.address)[0]
                adapted = Bundle.open(self.work / "adapted")
                print(
                    f"{model}, {source.name} to {target.name}: {percent(adapted, 'source_accuracy')} to "
                    f"{percent(adapted)}, {seconds:.1f} s",
                    flush=True,
                )

    def ssfa(self):
        """Few clean labels, and unlabelled images that are all corrupted. Each seed draws its own."""
        scores = {}
        for seed in range(self.options.seeds):
            data = fashion_folders(self.options.fashion, self.work / f"fashion-{seed}", seed)
            source = self.small_classifier(data["labelled"], seed)
            for method in ("fixmatch", "ssfa"):
                recipe = AdaptRecipe(method=method, seed=seed)
                adapted, seconds = timed(
                    partial(adapt, source, self.work / method, recipe=recipe, store=self.store, **data)
                )
                rows = adapted.metrics["distributions"]
                for name, figure in ((method, "accuracy"), ("source", "source_accuracy")):
                    scores.setdefault(name, {})[seed] = [100 * rows[role][figure] for role in rows]
                print(
                    f"seed {seed}, {method}: {np.round(scores[method][seed], 1)}, {seconds:.0f} s", flush=True
                )
        for name, rows_by_seed in scores.items():
            print(f"{name}, on {', '.join(rows)}: {np.mean(list(rows_by_seed.values()), axis=0).round(1)}")

    def small_classifier(self, labelled, seed):
        (folder := self.work / "resnet").mkdir(exist_ok=True)
        save_file(
            timm.create_model("resnet10t", num_classes=0, **SMALL_RESNET).state_dict(),
            folder / "model.safetensors",
        )
        config = {
            "architecture": "resnet10t",
            "model_args": SMALL_RESNET,
            "pretrained_cfg": {"input_size": [3, 32, 32], "num_classes": 0},
        }
        (folder / "config.json").write_text(json.dumps(config))
        recipe = Recipe(method="scratch", student=str(folder), image_size=32, seed=seed)
        return distill(
            self.work / "source", labelled=labelled, models=str(folder), recipe=recipe, store=self.store
        )

    def pretraining(self):
        """Trained on EuroSAT's pool, and examined on its test images."""
        pool, test, folders = (
            self.options.data / "eurosat" / "pool",
            self.options.data / "eurosat" / "test",
            [],
        )
        for name, share, rate in (
            ("random", 0, 1e-8),
            ("masked", 0, None),
            ("hybrid", 0.2, None),
            ("contrastive", 1, None),
        ):
            recipe = PretrainRecipe(
                contrastive=share, depth=4, image_size=64, rate=rate, epochs=1 if rate else 10
            )
            folders.append(folder := self.work / name)
            print(
                f"{name}: {timed(partial(pretrain, pool, folder, recipe=recipe, store=self.store))[1]:.0f} s",
                flush=True,
            )
        found = diagnose(test, self.work / "diagnosis", models=folders, images=1000, store=self.store)
        for name, model in found.models.items():
            print(Path(name).name)
            for curve in (
                "probe_mean",
                "probe_cls",
                "distance",
                "information",
                "token_similarity",
                "fourier",
            ):
                print(f"  {curve}: {[round(value, 3) for _, value in model['curves'][curve]]}")


def fashion_folders(source, root, seed):
    """The arguments of `adapt`. Training and test images come from the two published splits."""

    def read(split):
        images, labels = (
            np.frombuffer(
                gzip.decompress((source / f"{split}-{kind}-ubyte.gz").read_bytes()), np.uint8, offset=offset
            )
            for kind, offset in (("images-idx3", 16), ("labels-idx1", 8))
        )
        order = rng.permutation(len(labels))
        return np.pad(images.reshape(-1, 28, 28)[order], ((0, 0), (2, 2), (2, 2))), labels[order]

    def write(name, images, labels, kinds=None):
        for number, (image, label) in enumerate(zip(images, labels, strict=True)):
            (folder := root / name / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(corrupted(image, kinds, rng) if kinds else image).save(folder / f"{number}.png")
        return root / name

    rng, count = np.random.default_rng(seed), FASHION["unlabelled"]
    (images, labels), test = read("train"), [part[: FASHION["test"]] for part in read("t10k")]
    few = count + np.concatenate(
        [np.flatnonzero(labels[count:] == c)[: FASHION["labels_each"]] for c in range(10)]
    )
    return {
        "labelled": write("labelled", images[few], labels[few]),
        "unlabelled": write("unlabelled", images[:count], [""] * count, SEEN),
        "test": write("test", *test, SEEN),
        "test_labelled": write("test-labelled", *test),
        "test_unseen": write("test-unseen", *test, UNSEEN),
    }


def main():
    parts = ["prompts", "tuning_methods", "proxymix", "proxymix_features", "ssfa", "pretraining"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=lambda path: Path(path).absolute(), required=True)
    parser.add_argument(
        "--fashion", type=Path, default="/usr/share/datasets/fashion-mnist", help="Debian's, by default"
    )
    parser.add_argument("--store", required=True, help="keeps the vectors between runs")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--seeds", type=int, default=3, help="of ssfa")
    options = parser.parse_args()
    print(f"Machine: {peak_gflops():.0f} GFLOP/s", flush=True)
    for part in options.parts:
        with tempfile.TemporaryDirectory() as work:
            getattr(Benchmark(options, Path(work)), part)()


if __name__ == "__main__":
    main()
