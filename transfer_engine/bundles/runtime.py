"""Running a bundle's ONNX file."""

import os
from pathlib import Path

import numpy as np

from embedstore.parallel import usable_cores

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # it is read on import, and on by default

import onnxruntime

INPUT, OUTPUT = "pixels", "logits"


class Runtime:
    """Threads may share one. Each call uses up to `threads` cores."""

    def __init__(self, file: Path, threads: int | None = None) -> None:
        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads or usable_cores()
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(file.read_bytes(), options, ["CPUExecutionProvider"])

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        return self._session.run([OUTPUT], {INPUT: pixels})[0]
