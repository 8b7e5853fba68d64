"""How quickly a model runs here, for a forecast."""

import time
from functools import partial

import numpy as np

from embedstore.backbones.encoder import TunedEncoder
from embedstore.backbones.networks import load_network
from embedstore.devices import fastest_dtype, resolve_devices
from embedstore.extraction.lanes import GPU_BATCH
from embedstore.spaces import Space

CPU_TRIAL = 16


def images_per_second(space: Space, device: str | None) -> float:
    devices, recipe = resolve_devices(device), space.network.preprocessing
    count = CPU_TRIAL if devices[0].type == "cpu" else GPU_BATCH
    encode = TunedEncoder(
        partial(load_network, space), recipe, devices[0], fastest_dtype(devices[0]), count, space.network.int8
    )
    images = list(np.random.default_rng(0).integers(256, size=(count, *recipe.size, 3), dtype=np.uint8))
    encode(images)
    start = time.perf_counter()
    encode(images)
    return len(devices) * count / (time.perf_counter() - start)
