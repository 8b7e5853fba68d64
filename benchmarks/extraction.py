"""Both default models: Embedstore beside the usual float32 open_clip and timm loop, in one run.

Each side loads its models, reads the same files and ends with all vectors. Only the command pays for imports.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import open_clip
import timm
import torch
from PIL import Image
from torch.utils.data import DataLoader

from embedstore import Store
from embedstore.devices import fastest_dtype, resolve_device
from embedstore.parallel import usable_cores
from harness import DINO, default_models, peak_gflops, photographs, run_command, timed, write_folder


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


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="a folder of images to take crops of")
    parser.add_argument("--images", type=int, help="default: 2,000 on a CPU, 10,000 on a GPU")
    parser.add_argument("--large", action="store_true", help="make them 12-megapixel JPEGs")
    parser.add_argument("--device")
    parser.add_argument("--random-weights", action="store_true")
    options = parser.parse_args()
    device = resolve_device(options.device)
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else f"{usable_cores()} CPU cores"
    print(
        f"{hardware}, {fastest_dtype(device)}; one large product runs at {peak_gflops(device):,.0f} GFLOP/s"
    )

    with tempfile.TemporaryDirectory() as scratch:
        folder, count = Path(scratch), options.images or (2000 if device.type == "cpu" else 10_000)
        paths = write_folder(folder / "in", photographs(count, options.data, options.large and (4000, 3000)))
        print(f"{count:,} JPEGs of {np.mean([path.stat().st_size for path in paths]) / 1000:,.0f} kB")
        models, library_names = default_models(folder, options.random_weights)
        command = ["embed", "in", "--device", device, *(f"--model={model}" for model in models)]

        exact, loop = timed(lambda: usual_loop(paths, library_names, device))
        store = Store(folder / "python", device=str(device))
        dataset, python = timed(lambda: store.embed(folder / "in", models))
        rows = {"usual loop": loop, "Store.embed": python}
        for title, flags in {"command": [], "command, again": [], "command --fast": ["--fast"]}.items():
            rows[title] = run_command(folder, *command, *flags)[0]
        for title, seconds in rows.items():
            print(f"{title:16} {seconds:7.2f} s {count / seconds:9.1f} images/s {loop / seconds:7.2f}x")
        for space, expected in zip(dataset.spaces, exact, strict=True):
            cosines = torch.cosine_similarity(torch.tensor(np.float32(dataset.vectors(space))), expected)
            print(f"{space.name}: cosine to the loop {cosines.mean():.5f}, and {cosines.min():.5f} at worst")


if __name__ == "__main__":
    main()
