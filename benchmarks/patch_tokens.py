"""Makes a million real vectors for the retrieval benchmarks: DINOv2's patch tokens of 4,000 images."""

import argparse
from pathlib import Path

import numpy as np
import torch

from embedstore.backbones.encoder import TunedEncoder
from embedstore.backbones.networks import load_network
from embedstore.devices import fastest_dtype, resolve_device
from embedstore.images.decoding import decode_image
from embedstore.images.preprocessing import preprocess
from harness import DINO, image_files


def tokens_network(space):
    network = load_network(space)
    network.global_pool = ""
    return torch.nn.Sequential(network)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs="+", help="folders, each of which gives up to 1,200")
    parser.add_argument("--out", required=True)
    options, rng, device = parser.parse_args(), np.random.default_rng(0), resolve_device()
    files = [file for folder in options.images for file in rng.permutation(image_files(folder))[:1200]][:4000]
    space = DINO.space(DINO.revision)
    recipe = space.network.preprocessing
    encode = TunedEncoder(lambda: tokens_network(space), recipe, device, fastest_dtype(device), 32)
    batches = np.array_split(files, len(files) // 32)
    tokens = [
        encode([preprocess(decode_image(file.read_bytes()), recipe) for file in b])[:, 1:] for b in batches
    ]
    np.save(options.out, np.concatenate(tokens).reshape(-1, DINO.width))


if __name__ == "__main__":
    main()
