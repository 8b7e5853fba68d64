"""Each job as one would script it without Embedstore: from files to files, on the CPU, with no checks."""

import hashlib
import math
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import open_clip
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import timm
import torch
from PIL import Image
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

from embedstore.parallel import usable_cores
from everything_inputs import CLASSES, QUERIES, STUDENT_SIDE, WIDTHS
from retrieval.indexes.choice import FEWEST_ROWS, TRAINING_ROWS_PER_LIST, choose, parse_memory
from retrieval.indexes.library import load_faiss
from transfer_engine.bundles.runtime import Runtime
from turtle_engine.runs.evaluation import HELD_OUT_SHARE, MAX_ROWS

faiss = load_faiss()


def unit_rows(file, chosen=slice(None)):
    rows = torch.from_numpy(np.load(file, mmap_mode="c")[chosen]).float().numpy()
    faiss.normalize_L2(rows)
    return rows


def both_spaces(inputs, chosen=slice(None)):
    return np.hstack([unit_rows(inputs / f"{space}.npy", chosen) for space in WIDTHS])


def embed(inputs):
    model = timm.create_model(f"local-dir:{inputs.model('tiny')}", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    images = timm.data.ImageDataset(str(inputs / "images"), transform=transform)
    loader = torch.utils.data.DataLoader(
        images, batch_size=64, num_workers=usable_cores(), multiprocessing_context="fork"
    )
    with torch.inference_mode():
        np.save("vectors.npy", torch.cat([model(batch) for batch, _ in loader]).half().numpy())


def copy(inputs):
    with Path("copy.npy").open("wb") as file:
        np.save(file, np.load(inputs / "first.npy", mmap_mode="r"))
        os.fsync(file.fileno())


def export(inputs):
    rows = np.load(inputs / "first.npy", mmap_mode="r")
    keys = pa.array(np.arange(len(rows))).cast(pa.string())
    table = pa.table(
        {"key": keys, "embedding": pa.FixedSizeListArray.from_arrays(rows.ravel(), rows.shape[1])}
    )
    pq.write_table(table, "vectors.parquet", use_dictionary=False)


def discover(inputs):
    """FAISS trains on a sample, as the solver does, which makes it far quicker than scikit-learn."""
    rows = both_spaces(inputs)
    kmeans = faiss.Kmeans(rows.shape[1], CLASSES, nredo=10, min_points_per_centroid=1)
    kmeans.train(rows)
    labels = kmeans.assign(rows)[1]
    pq.write_table(pa.table({"cluster": labels}), "labels.parquet")


def predict(inputs):
    rows = both_spaces(inputs)
    pq.write_table(pa.table({"cluster": (rows @ rows[:CLASSES].T).argmax(1)}), "labels.parquet")


def evaluate(inputs):
    """Two of the four baselines that `evaluate` fits, on as many rows."""
    rows = both_spaces(inputs, slice(MAX_ROWS))
    labels = pyarrow.csv.read_csv(inputs / "labels.csv")["label"].to_numpy()[:MAX_ROWS]
    split = int(HELD_OUT_SHARE * len(rows))
    for model in (KMeans(CLASSES, n_init=10, random_state=0), LogisticRegression(max_iter=1000)):
        predicted = model.fit(rows[split:], labels[split:]).predict(rows[:split])
        for score in (adjusted_rand_score, normalized_mutual_info_score):
            score(labels[:split], predicted)


def index(inputs):
    """The same kind of index, trained on as many rows, and not tuned."""
    rows = unit_rows(inputs / "gallery.npy")
    chosen = choose(*rows.shape, parse_memory(None), gpu=False)
    factory = chosen.factory if len(rows) >= FEWEST_ROWS else "Flat"
    built = faiss.index_factory(rows.shape[1], factory, faiss.METRIC_INNER_PRODUCT)
    built.train(rows[: TRAINING_ROWS_PER_LIST * chosen.lists])
    built.add(rows)
    faiss.write_index(built, "gallery.faiss")


def search_index(inputs):
    """With no re-ranking."""
    built = faiss.read_index("gallery.faiss", faiss.IO_FLAG_MMAP_IFC)
    if lists := faiss.try_extract_index_ivf(built):
        lists.nprobe = 16
    built.search(unit_rows(inputs / "gallery.npy", [0]), 10)


def search_exactly(inputs, k=10):
    queries, gallery = unit_rows(inputs / "queries.npy"), unit_rows(inputs / "gallery.npy")
    return faiss.knn(queries, gallery, k, faiss.METRIC_INNER_PRODUCT)[1]


def search_new_text(inputs):
    model = open_clip.create_model(f"local-dir:{inputs.model('clip')}").eval()
    with torch.inference_mode():
        np.save("text.npy", model.encode_text(open_clip.tokenize(["a bee on a flower"])).numpy())
    search_cached_text(inputs)


def search_cached_text(inputs):
    faiss.knn(unit_rows("text.npy"), unit_rows(inputs / "clip.npy"), 10, faiss.METRIC_INNER_PRODUCT)


def dedup(inputs):
    """The close pairs only, from four cells of an inverted file."""
    rows = unit_rows(inputs / "gallery.npy")
    lists = round(math.sqrt(len(rows)))
    built = faiss.index_factory(rows.shape[1], f"IVF{lists},Flat", faiss.METRIC_INNER_PRODUCT)
    built.train(rows[: TRAINING_ROWS_PER_LIST * lists])
    built.add(rows)
    built.nprobe = 4
    built.range_search(rows, 0.95)


def transfer_set(inputs):
    """Copies are not passed over."""
    size = inputs.counts["gallery rows"] // 10
    ranked = search_exactly(inputs, math.ceil(4 * size / QUERIES)).T.ravel()
    drawn = ranked[np.sort(np.unique(ranked, return_index=True)[1])[:size]]
    pq.write_table(pa.table({"row": drawn}), "set.parquet")


def verify(inputs):
    for path in filter(Path.is_file, (inputs / "python/store/spaces").rglob("*")):
        with path.open("rb") as file:
            hashlib.file_digest(file, "sha256")


def predict_bundle(inputs):
    runtime, files = Runtime(Path(inputs.model("bundle"), "model.onnx"), threads=1), inputs.image_files()

    def label(start):
        images = [Image.open(file).convert("RGB") for file in files[start : start + 32]]
        return runtime(np.stack([image.resize((STUDENT_SIDE, STUDENT_SIDE)) for image in images])).argmax(1)

    with ThreadPoolExecutor(usable_cores()) as pool:
        labels = np.concatenate(list(pool.map(label, range(0, len(files), 32))))
    pq.write_table(pa.table({"cluster": labels}), "labels.parquet")
