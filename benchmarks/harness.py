"""What the benchmarks share: a clock, a way to run the command, images and the default models."""

import io
import itertools
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch
from PIL import Image

from embedstore.backbones.catalogue import catalogue, preset_models
from embedstore.backbones.weights import HubFile, MissingWeightsError, weights_file
from embedstore.devices import fastest_dtype, resolve_device
from embedstore.io import places
from embedstore.sources.parts import IMAGE_SUFFIXES, suffix_of

CLIP, DINO = (catalogue()[name] for name in preset_models())


def timed(work):
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def best_time(work, repeats=3):
    return min(timed(work)[1] for _ in range(repeats))


def peak_gflops(device=None):
    """How fast this machine is just now."""
    device = resolve_device(device)
    left, right = (torch.randn(2048, 2048, device=device, dtype=fastest_dtype(device)) for _ in range(2))
    return 2 * 2048**3 / 1e9 / best_time(lambda: (left @ right)[0, 0].item(), 10)


def own_megabytes(process):
    """Without the files that it maps, which the system can drop at any time. Zero once it has ended."""
    with suppress(psutil.Error):
        memory = process.memory_info()
        return (memory.rss - getattr(memory, "shared", 0)) / 1e6
    return 0


def run_command(folder, *arguments, store="store"):
    """Seconds and peak megabytes of the whole command, run in `folder`."""
    environment = os.environ | {"EMBEDSTORE_HOME": str(Path(folder, store))}
    command, start, peak = [sys.executable, "-m", "cli", *map(str, arguments)], time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, cwd=folder, env=environment, stdout=subprocess.DEVNULL, stderr=log)
        while process.poll() is None:
            peak = max(peak, own_megabytes(process))
            time.sleep(0.02)
        if process.returncode:
            log.seek(0)
            raise SystemExit(log.read())
    return time.perf_counter() - start, peak


def image_files(folder):
    return [Path(folder, path) for path, _ in places.walk(str(folder)) if suffix_of(path) in IMAGE_SUFFIXES]


def photographs(count, data=None, size=None):
    """JPEGs that all differ: random crops of the images under `data`, or of scikit-learn's two."""
    rng = np.random.default_rng(0)
    if data:
        originals = image_files(data)
    else:
        from sklearn.datasets import load_sample_images

        originals = load_sample_images().filenames
    for number in range(count):
        image = Image.open(originals[number % len(originals)]).convert("RGB")
        margins = rng.uniform(0, 0.15, 4) * [1, 1, -1, -1] + [0, 0, 1, 1]
        image = image.crop(tuple(margins * (image.size * 2)))
        if size:  # with a sensor's noise, which is much of what a decoder works on
            noisy = np.asarray(image.resize(size), np.int16) + rng.integers(-6, 7, (*size[::-1], 1), np.int16)
            image = Image.fromarray(noisy.clip(0, 255).astype(np.uint8))
        image.save(file := io.BytesIO(), "JPEG", quality=90, comment=str(number))
        yield file.getvalue()


def cheap_jpegs(count, size):
    """500 pictures over and over. A comment in each file makes its bytes its own."""
    pictures = itertools.cycle(photographs(min(count, 500), size=size))
    return (b"\xff\xd8\xff\xfe\x00\x0a%08d" % number + next(pictures)[2:] for number in range(count))


def write_folder(folder, files):
    folder.mkdir(parents=True)
    for number, data in enumerate(files):
        (folder / f"{number:07}.jpg").write_bytes(data)
    return sorted(folder.iterdir())


def write_tars(folder, files, each):
    folder.mkdir(parents=True)
    for shard, members in itertools.groupby(enumerate(files), lambda pair: pair[0] // each):
        with tarfile.open(folder / f"{shard:05}.tar", "w") as tar:
            for number, data in members:
                header = tarfile.TarInfo(f"{number:09}.jpg")
                header.size = len(data)
                tar.addfile(header, io.BytesIO(data))
    return sorted(folder.iterdir())


def default_models(folder, random_weights):
    """The two models as Embedstore names them, and as their libraries do."""
    if not random_weights:
        try:
            for entry in (CLIP, DINO):
                weights_file(entry.space(entry.revision))
                HubFile(entry.repository, "main", entry.file).fetch()  # the libraries pin no revision
            HubFile(CLIP.repository, "main", "open_clip_config.json").fetch()
            return [CLIP.name, DINO.name], [f"hf-hub:{CLIP.repository}", DINO.architecture]
        except MissingWeightsError:
            pass
    print("Weights: random")
    import open_clip
    from safetensors.torch import save_file

    (clip := folder / "clip").mkdir()
    config = open_clip.get_model_config(CLIP.architecture) | {"quick_gelu": True}
    save_file(open_clip.CLIP(**config).state_dict(), clip / CLIP.file)
    (clip / "open_clip_config.json").write_text(json.dumps({"model_cfg": config}))
    dino = random_vit(folder / "dino", DINO.architecture.partition(".")[0], img_size=DINO.size)
    return [str(clip), dino], [f"local-dir:{clip}", f"local-dir:{dino}"]


def tiny_model(folder):
    """So cheap that a run's time and memory are those of everything else."""
    return random_vit(folder / "tiny", "vit_tiny_patch16_224", img_size=32, embed_dim=48, depth=1)


def random_vit(folder, architecture, **shape):
    import timm
    from safetensors.torch import save_file

    folder.mkdir()
    shape["init_values"] = 0.3
    save_file(timm.create_model(architecture, num_classes=0, **shape).state_dict(), folder / DINO.file)
    record = {"input_size": [3, *[shape["img_size"]] * 2], "crop_pct": 0.875, "num_classes": 0}
    config = {"architecture": architecture, "model_args": shape, "pretrained_cfg": record}
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)
