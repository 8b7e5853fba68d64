"""Both default models: Embedstore beside the usual float32 open_clip and timm loop, in one run.

Each side loads its models, reads the same files and ends with all vectors. Without --data the images are
random crops of scikit-learn's two photographs. If the weights cannot be had, both sides get random ones.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import open_clip
import timm
import torch
from embedstore.images.folder import list_images
from PIL import Image
from safetensors.torch import save_file
from sklearn.datasets import load_sample_images
from torch.utils.data import DataLoader

from embedstore import Store
from embedstore.backbones.catalogue import catalogue, preset_models
from embedstore.backbones.encoder import Encoder
from embedstore.backbones.lean_vit import make_lean
from embedstore.backbones.networks import load_network
from embedstore.backbones.weights import HubFile, MissingWeightsError, weights_file
from embedstore.devices import fastest_dtype, resolve_device
from embedstore.images.decoding import decode_image
from embedstore.images.preprocessing import preprocess
from embedstore.parallel import usable_cores

CLIP, DINO = (catalogue()[name] for name in preset_models())


def gather_images(folder, count, data):
    folder.mkdir()
    rng = np.random.default_rng(0)
    if data:
        files = list_images(data)[0]
        for number, chosen in enumerate(rng.permutation(len(files))[:count]):
            original = (data / files[chosen].path).resolve()
            (folder / f"{number:07}{original.suffix}").symlink_to(original)
        return
    photographs = load_sample_images().images
    for number in range(count):
        top, left, bottom, right = rng.integers(1, 130, 4)
        Image.fromarray(photographs[number % 2][top:-bottom, left:-right]).save(folder / f"{number:07}.jpg")


def random_models(folder):
    """The default architectures and preprocessing, as local model folders."""
    clip, dino = folder / "clip", folder / "dino"
    clip.mkdir(), dino.mkdir()
    config = open_clip.get_model_config(CLIP.architecture) | {"quick_gelu": True}
    save_file(open_clip.CLIP(**config).state_dict(), clip / CLIP.file)
    (clip / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))

    architecture, shape = DINO.architecture.partition(".")[0], {"img_size": DINO.size, "init_values": 0.3}
    save_file(timm.create_model(architecture, **shape).state_dict(), dino / DINO.file)
    record = {"input_size": [3, DINO.size, DINO.size], "crop_pct": DINO.size / DINO.resize, "num_classes": 0}
    config = {"architecture": architecture, "model_args": shape, "pretrained_cfg": record}
    (dino / "config.json").write_text(json.dumps(config))
    return [str(clip), str(dino)], [f"local-dir:{clip}", f"local-dir:{dino}"]


def choose_models(folder, random_weights):
    """The two models as Embedstore names them, and as their libraries do."""
    if not random_weights:
        try:
            for entry in (CLIP, DINO):
                weights_file(entry.space(entry.revision))
                HubFile(entry.repository, "main", entry.file).fetch()  # the usual loop pins no revision
            HubFile(CLIP.repository, "main", "open_clip_config.json").fetch()
            return [CLIP.name, DINO.name], [f"hf-hub:{CLIP.repository}", DINO.architecture]
        except MissingWeightsError:
            pass
    print("Weights: random")
    return random_models(folder)


class Files:
    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, number):
        return self.transform(Image.open(self.paths[number]).convert("RGB"))


@torch.inference_mode()
def usual_loop(paths, names, device):
    clip, clip_transform = open_clip.create_model_from_pretrained(names[0])
    dino = timm.create_model(names[1], pretrained=True, img_size=DINO.size)
    dino_transform = timm.data.create_transform(
        DINO.size, crop_pct=DINO.size / DINO.resize, interpolation="bicubic"
    )
    vectors = []
    for model, transform in ((clip.visual, clip_transform), (dino, dino_transform)):
        model.to(device).eval()
        loader = DataLoader(
            Files(paths, transform), 64, num_workers=usable_cores(), pin_memory=device.type == "cuda"
        )
        vectors.append(torch.cat([model(batch.to(device)).cpu() for batch in loader]))
    return vectors


def print_agreement(title, vectors, exact):
    cosines = torch.cosine_similarity(torch.tensor(np.asarray(vectors, np.float32)), exact)
    print(f"{title}: cosine to the loop {cosines.mean():.5f} on average, {cosines.min():.5f} at worst")


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def peak_gflops(device):
    left, right = (torch.randn(2048, 2048, device=device, dtype=fastest_dtype(device)) for _ in range(2))
    return 2 * 2048**3 / 1e9 / min(timed(lambda: (left @ right)[0, 0].item())[1] for _ in range(10))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder to draw the images from")
    parser.add_argument("--images", type=int, help="default: 256 on a CPU, 10,000 on a GPU")
    parser.add_argument("--device")
    parser.add_argument("--random-weights", action="store_true")
    parser.add_argument(
        "--bf16-images", type=int, default=0, help="also check this many in bfloat16, even if emulated"
    )
    options = parser.parse_args()
    device = resolve_device(options.device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{usable_cores()} CPU cores"
    print(
        f"{hardware}, {fastest_dtype(device)}; one large product runs at {peak_gflops(device):,.0f} GFLOP/s"
    )

    with tempfile.TemporaryDirectory() as scratch:
        scratch, images = Path(scratch), Path(scratch, "images")
        gather_images(images, options.images or (256 if device.type == "cpu" else 10_000), options.data)
        paths = sorted(images.iterdir())
        models, library_names = choose_models(scratch, options.random_weights)
        command = [
            sys.executable,
            "-m",
            "cli",
            "embed",
            images,
            "--device",
            str(device),
            "--store",
            scratch / "cli",
        ]
        command += [f"--model={model}" for model in models]

        exact, loop = timed(lambda: usual_loop(paths, library_names, device))
        dataset, python = timed(lambda: Store(scratch / "python", device=str(device)).embed(images, models))
        cold, warm = (
            timed(lambda: subprocess.run(command, check=True, capture_output=True))[1] for _ in range(2)
        )
        rows = {
            "usual loop": loop,
            "Store.embed": python,
            "command, with start-up": cold,
            "command, cached": warm,
        }
        for title, seconds in rows.items():
            print(f"{title:24} {seconds:7.2f} s {len(paths) / seconds:9.1f} images/s {loop / seconds:7.2f}x")

        for space, expected in zip(dataset.spaces, exact, strict=True):
            print_agreement(space.name, dataset.vectors(space), expected)
            if options.bf16_images:
                recipe = space.network.preprocessing
                pixels = [
                    preprocess(decode_image(p.read_bytes()), recipe) for p in paths[: options.bf16_images]
                ]
                encoder = Encoder(make_lean(load_network(space)), recipe, device, max_batch=16)
                encoder.lower_precision(torch.bfloat16, pixels[:1])
                print_agreement(f"{space.name} in bfloat16", encoder(pixels), expected[: len(pixels)])


if __name__ == "__main__":
    main()
