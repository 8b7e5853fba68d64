"""CLIP B/32 from JPEG tars: Embedstore beside open_clip with autocast and a tuned DataLoader.

Both sides load the model and end with all vectors. It is meant for a GPU, and runs anywhere.
"""

import argparse
import io
import tarfile
import tempfile
from pathlib import Path

import open_clip
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from embedstore import Store
from embedstore.devices import fastest_dtype, resolve_device
from embedstore.images import device_decoding
from embedstore.parallel import usable_cores
from harness import cheap_jpegs, default_models, timed, write_tars


class Tars(IterableDataset):
    def __init__(self, paths, transform):
        self.paths, self.transform = paths, transform

    def __iter__(self):
        worker = get_worker_info()
        for path in self.paths[worker.id :: worker.num_workers]:
            with tarfile.open(path, "r|") as tar:
                for member in tar:
                    yield self.transform(Image.open(io.BytesIO(tar.extractfile(member).read())))


@torch.inference_mode()
def tuned_loop(paths, name, device):
    model, transform = open_clip.create_model_from_pretrained(name, device=device)
    options = {"num_workers": usable_cores(), "pin_memory": device.type == "cuda", "prefetch_factor": 4}
    with torch.autocast(device.type, fastest_dtype(device)):
        batches = DataLoader(Tars(paths, transform), 256, **options)
        return torch.cat([model.eval().encode_image(b.to(device, non_blocking=True)) for b in batches]).cpu()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, help="default: 200,000 on a GPU, 512 on a CPU")
    parser.add_argument("--random-weights", action="store_true")
    options, device = parser.parse_args(), resolve_device()
    count = options.images or (512 if device.type == "cpu" else 200_000)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        files = cheap_jpegs(count, (256, 256))  # img2dataset's default size
        paths = write_tars(folder / "in", files, -(-count // (2 * usable_cores())))
        models, library_names = default_models(folder, options.random_weights)
        loop = timed(lambda: tuned_loop(paths, library_names[0], device))[1]
        ours = timed(lambda: Store(folder / "store").embed(folder / "in", models[0]))[1]
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else device
    print(f"{hardware}; JPEGs are decoded on {'it' if device_decoding.is_available(device) else 'the CPU'}")
    print(f"open_clip {count / loop:,.0f} images/s, Embedstore {count / ours:,.0f}: {loop / ours:.2f}x")


if __name__ == "__main__":
    main()
