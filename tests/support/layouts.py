"""Files as other tools write them."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


def picture(seed, kind="JPEG", size=(40, 50)):
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    Image.fromarray(coarse).resize(size).save(data := io.BytesIO(), kind)
    return data.getvalue()


def write_files(folder, members):
    for name, data in members.items():
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data.encode() if isinstance(data, str) else data)
    return Path(folder)


def write_tar(path, members):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            header, data = tarfile.TarInfo(name), data.encode() if isinstance(data, str) else data
            header.size = len(data)
            tar.addfile(header, io.BytesIO(data))
    return Path(path)


def write_gallery(folder, tars=3, each=8):
    """Every tar uses the same member names."""
    for tar in range(tars):
        write_tar(f"{folder}/{tar:03}.tar", {f"{n}.jpg": picture(1000 * tar + n) for n in range(each)})
    return Path(folder)


def write_img2dataset(folder, layout):
    """Two shards of keys out of order, with a failed download in each. Image n is `picture(n)`."""
    Path(folder).mkdir()
    for shard in range(2):
        rows, members = [], {}
        for position in (2, 0, 3, 1):
            key, failed = f"{shard:05}{position:04}", position == 3
            row = {
                "url": f"https://example.org/{key}",
                "caption": f"text {int(key)}",
                "key": key,
                "width": 40,
            }
            row |= {"status": "failed_to_download" if failed else "success", "sha256": "of the original"}
            image = None if failed else picture(int(key))
            rows.append(row | ({"jpg": image} if layout == "parquet" else {}))
            if not failed:
                members |= {f"{key}.jpg": image, f"{key}.txt": row["caption"], f"{key}.json": json.dumps(row)}
        pq.write_table(pa.Table.from_pylist(rows), f"{folder}/{shard:05}.parquet")
        Path(f"{folder}/{shard:05}_stats.json").write_text('{"count": 4}')
        if layout == "webdataset":
            write_tar(f"{folder}/{shard:05}.tar", members)
        elif layout == "files":
            write_files(f"{folder}/{shard:05}", members)
    return folder


def write_hugging_face(path, labels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    images = [{"bytes": picture(n), "path": f"{n}.jpg" if n else None} for n in range(len(labels))]
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": ["cat", "dog"]}}
    about = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table({"image": images, "label": labels}, metadata=about), path, row_group_size=2)
