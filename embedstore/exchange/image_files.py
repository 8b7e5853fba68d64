"""Copying a dataset's images out of wherever they lie, into a folder or WebDataset tars."""

import io
import itertools
import json
import tarfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pyarrow as pa

from embedstore.errors import InputError
from embedstore.images.decoding import UnreadableImageError, format_of
from embedstore.io.tables import write_csv
from embedstore.parallel import map_ahead
from embedstore.progress import OnProgress, Progress
from embedstore.sources.loose import READERS
from embedstore.sources.parts import IMAGE_SUFFIXES
from embedstore.sources.rows import Failure
from embedstore.store.datasets import Dataset, as_name
from embedstore.views import WHOLE_IMAGE

IMAGES_PER_TAR = 10_000
CROP_QUALITY = 95

_File = tuple[int, str, bytes]  # its position among the rows that were asked for, its name and its bytes


def as_file(dataset: Dataset, row: int) -> tuple[str, bytes]:
    """A safe name, whatever the key, and the original bytes. A crop is saved anew."""
    stem, _, suffix = dataset.column("key")[row].as_py().rpartition("/")[2].rpartition(".")
    if dataset.view(row) != WHOLE_IMAGE:
        crop = dataset.image(row)
        crop.info.clear()  # its pixels are upright and in sRGB already
        crop.save(buffer := io.BytesIO(), "JPEG", quality=CROP_QUALITY, subsampling=0)
        return f"{as_name(stem or suffix)}.jpg", buffer.getvalue()
    data = dataset.image_bytes(row)
    if suffix.lower() not in IMAGE_SUFFIXES:
        stem, suffix = stem or suffix, format_of(data)
    return f"{as_name(stem)}.{suffix}", data


class ImageCopier:
    """`about` has a row for each of `rows`, and goes along with them. `skipped` have changed or gone."""

    def __init__(
        self, dataset: Dataset, rows: Sequence[int], about: pa.Table, on_progress: OnProgress
    ) -> None:
        self._dataset, self._rows, self._about, self._on_progress = dataset, rows, about, on_progress
        self.skipped: list[Failure] = []

    def to_folder(self, folder: Path) -> None:
        """As a Hugging Face imagefolder. The names sort in the order of the rows."""
        names, digits = {}, len(str(len(self._rows)))
        for position, name, data in self._files():
            names[position] = f"{position + 1:0{digits}}-{name}"
            (folder / names[position]).write_bytes(data)
        written = sorted(names)
        about = self._about.take(pa.array(written, pa.int64()))
        write_csv(
            about.add_column(0, "file_name", pa.array(map(names.get, written), pa.string())),
            folder / "metadata.csv",
        )

    def to_tars(self, folder: Path) -> None:
        for shard, files in itertools.groupby(
            enumerate(self._files()), lambda pair: pair[0] // IMAGES_PER_TAR
        ):
            with tarfile.open(folder / f"{shard:05}.tar", "w") as tar:
                for _, (position, name, data) in files:
                    about: dict[str, Any] = self._about.slice(position, 1).to_pylist()[0]
                    members = {name.rpartition(".")[2].lower(): data, "json": json.dumps(about).encode()}
                    members |= {"txt": about["caption"].encode()} if about.get("caption") else {}
                    for suffix, content in members.items():
                        header = tarfile.TarInfo(f"{position:09}.{suffix}")
                        header.size = len(content)
                        tar.addfile(header, io.BytesIO(content))

    def _files(self) -> Iterator[_File]:
        def read(position: int) -> _File | Failure:
            row = self._rows[position]
            try:
                return position, *as_file(self._dataset, row)
            except UnreadableImageError as error:
                return Failure(self._dataset.column("key")[row].as_py(), str(error))

        in_source_order = sorted(range(len(self._rows)), key=self._rows.__getitem__)
        with ThreadPoolExecutor(READERS, "copy") as pool:
            for done, file in enumerate(map_ahead(pool, read, in_source_order, READERS), 1):
                if isinstance(file, Failure):
                    self.skipped.append(file)
                else:
                    yield file
                self._on_progress(Progress("Copying images", done, len(self._rows)))
        if self._rows and len(self.skipped) == len(self._rows):
            key, reason, *_ = self.skipped[0]
            raise InputError(
                f"No image can be copied ({key}: {reason}); if they moved, run `embedstore relocate`."
            )
