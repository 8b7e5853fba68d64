"""The forward pass alone, on the CPU: Embedstore beside torch.compile, OpenVINO and ONNX Runtime.

It needs `pip install openvino onnxruntime onnx`, and a C++ compiler for torch.compile.
"""

import argparse
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch

from embedstore import Store
from embedstore.backbones.networks import load_network
from embedstore.devices import fastest_dtype
from embedstore.extraction.lanes import CPU_BATCH, Lanes
from embedstore.extraction.tasks import Target, Task, prepare
from embedstore.parallel import usable_cores
from embedstore.views import WHOLE_IMAGE
from harness import CLIP, DINO, best_time, photographs

DTYPE = fastest_dtype(torch.device("cpu"))


def batched(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def embedstore(space, files):
    images = [prepare(Task(b"", data, (Target(space, WHOLE_IMAGE),))) for data in files]
    with Lanes("cpu", None) as lanes:
        return best_time(lambda: list(lanes.encode(batched(images, CPU_BATCH))), 4)


@torch.no_grad()
def torch_compile(space, batches, _):
    torch._inductor.config.freezing = True
    network = torch.compile(load_network(space).to(DTYPE), dynamic=False)
    return best_time(lambda: [network(batch.to(DTYPE)) for batch in batches], 4)


def openvino(_, batches, onnx_file):
    """The better of its two modes. It picks bfloat16 by itself."""
    sys.modules["openvino_telemetry"] = None
    import openvino

    def in_mode(mode):
        model = openvino.Core().compile_model(onnx_file, "CPU", {"PERFORMANCE_HINT": mode})
        queue = openvino.AsyncInferQueue(model)
        return best_time(lambda: ([queue.start_async([b.numpy()]) for b in batches], queue.wait_all()), 4)

    return min(map(in_mode, ["LATENCY", "THROUGHPUT"]))


def onnx_runtime(_, batches, onnx_file):
    """In float32, as it has no bfloat16 on x86, with a batch on each core."""
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(onnx_file, options)
    with ThreadPoolExecutor(usable_cores()) as pool:
        return best_time(lambda: list(pool.map(lambda b: session.run(None, {"x": b.numpy()}), batches)), 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=128)
    parser.add_argument("--peer-batch", type=int, default=16)
    options = parser.parse_args()
    count = options.images
    files = list(photographs(count))
    torch.backends.mha.set_fastpath_enabled(False)  # its fused operator cannot be exported
    with tempfile.TemporaryDirectory() as folder:
        for name in (CLIP.name, DINO.name):
            space, fast = Store(folder).spaces_of([name, f"{name}@fast"])
            pixels = np.random.default_rng(0).normal(size=(count, 3, *space.network.preprocessing.size))
            batches, onnx_file = (
                batched(torch.tensor(pixels).float(), options.peer_batch),
                str(Path(folder, ".model.onnx")),
            )
            torch.onnx.export(load_network(space), (batches[0],), onnx_file, input_names=["x"], dynamo=False)
            seconds = {
                p.__name__: p(space, batches, onnx_file) for p in (torch_compile, openvino, onnx_runtime)
            }
            best_peer = min(seconds.values())
            seconds |= {"Embedstore": embedstore(space, files), "Embedstore --fast": embedstore(fast, files)}
            for title, taken in seconds.items():
                print(
                    f"{name:13} {title:18} {count / taken:6.1f} images/s {best_peer / taken:5.2f}x",
                    flush=True,
                )


if __name__ == "__main__":
    main()
