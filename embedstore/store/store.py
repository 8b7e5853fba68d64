"""The public face of a store."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from embedstore.backbones.catalogue import preset_models
from embedstore.backbones.names import resolve_model
from embedstore.errors import InputError
from embedstore.extraction.folder_job import FolderJob
from embedstore.extraction.pipeline import Target
from embedstore.extraction.texts import embed_texts
from embedstore.files import create_json, user_path
from embedstore.images.folder import Failure
from embedstore.progress import OnProgress, ignore_progress
from embedstore.spaces import Space
from embedstore.store.datasets import Dataset, dataset_names, find_dataset, save_dataset
from embedstore.store.exchange import check_export_path, export_vectors, import_npy
from embedstore.store.keys import Keys, items_from_arrow
from embedstore.store.layout import FORMAT_VERSION, Layout, default_root
from embedstore.store.naming import DATASET_PREFIX, dataset_named, name_for_folder
from embedstore.store.segments import SpaceFolder
from embedstore.store.vectors import Snapshot
from embedstore.store.verify import Verification, read_space, verify_store
from embedstore.views import WHOLE_IMAGE, View

Model = str | Path | Space
Data = str | Path | Dataset


@dataclass(frozen=True)
class SpaceUsage:
    space: Space
    vectors: int
    segments: int
    bytes: int


@dataclass(frozen=True)
class Export:
    space: Space
    rows: int
    files: list[Path]
    skipped: list[Failure]


class Store:
    """A folder of vectors, each computed once. It is created by the first write.

    `path` defaults to $EMBEDSTORE_HOME, else the user's data folder. Models run on `device` (default: the
    best present), `batch_size` images at a time. `on_progress` hears about all long work.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        *,
        device: str | None = None,
        batch_size: int | None = None,
        on_progress: OnProgress = ignore_progress,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise InputError(f"The batch size must be at least 1, not {batch_size}.")
        self._layout = Layout(user_path(path) if path else default_root())
        self.path = self._layout.root
        self.format_version = FORMAT_VERSION
        self.device = device
        self.batch_size = batch_size
        self.on_progress = on_progress

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r})"

    def embed(
        self,
        source: str | Path,
        models: Model | Sequence[Model] | None = None,
        *,
        name: str | None = None,
        views: Sequence[View] = (),
    ) -> Dataset:
        """Computes what the store lacks of a folder's images, and records the folder as a dataset.

        `views` are crops to embed beside the whole image.
        """
        if not str(source):
            raise InputError("The source is an empty string; give a folder of images.")
        folder = user_path(source).resolve()
        earlier = find_dataset(self._layout, name_for_folder(self._layout, folder, name))
        spaces = self._resolve(_as_list(models) or preset_models())
        for space in spaces:
            if space.backbone is None:
                raise InputError(
                    f"'{space.name}' was imported and cannot embed images; import their vectors too."
                )

        targets = [Target(space, view) for space in spaces for view in dict.fromkeys([WHOLE_IMAGE, *views])]
        job = FolderJob(self._layout, folder, targets, earlier.failures if earlier else [], self.on_progress)
        for view in views:
            self._layout.create()
            create_json(self._layout.views / f"{view.id:016x}.json", view.to_json())
        table, failures, counts = job.run(self.device, self.batch_size)

        while True:  # chosen afresh, as another process may have used the name meanwhile
            final_name = name_for_folder(self._layout, folder, name, table["hash"])
            earlier = find_dataset(self._layout, final_name)
            covering = self._still_covering(earlier, spaces, Keys.of(items_from_arrow(table["hash"])))
            if dataset := save_dataset(
                self._layout,
                final_name,
                table,
                after=earlier,
                source=folder,
                spaces=covering,
                failures=failures,
            ):
                return replace(dataset, spaces=tuple(spaces), counts=counts)

    def load(self, data: Data, models: Model | Sequence[Model] | None = None) -> Dataset:
        """A folder or a dataset's name, with `spaces` just those of `models`; what is missing is embedded.

        Without `models`, a folder gets the default ones and a dataset keeps its own.
        """
        wanted = _as_list(models)
        dataset = data if isinstance(data, Dataset) else dataset_named(self._layout, data)
        if dataset is None:
            return self.embed(str(data), wanted)
        if dataset.source is None:
            spaces = [dataset.space(m if isinstance(m, Space) else str(m)) for m in wanted or dataset.spaces]
            return replace(dataset, spaces=tuple(dict.fromkeys(spaces)))

        spaces = self._resolve(wanted or dataset.spaces)
        names_the_folder_too = isinstance(data, str) and Path(data).is_dir()
        if names_the_folder_too or not set(spaces) <= set(dataset.spaces):
            return self.embed(dataset.source, spaces, name=dataset.name)
        return replace(dataset, spaces=tuple(spaces))

    def embed_texts(self, texts: Sequence[str], model: Model) -> np.ndarray:
        """Vectors from a CLIP model's text tower, one row a text. They are cached as images' are."""
        return embed_texts(
            self._layout, texts, resolve_model(model, self._layout), self.device, self.on_progress
        )

    def import_vectors(self, file: str | Path, *, name: str, space: str) -> Dataset:
        """Takes in a .npy array. Keys are row numbers; a second space for the same `name` joins by them."""
        return import_npy(self._layout, user_path(file), name, space, self.on_progress)

    def export(self, data: Data, out: str | Path, model: Model | None = None) -> Export:
        """Writes the vectors of one space (default: the first) to a .parquet or .npy file."""
        check_export_path(user_path(out))
        if model is None and not isinstance(data, Dataset) and dataset_named(self._layout, data) is None:
            known = find_dataset(self._layout, name_for_folder(self._layout, user_path(data).resolve(), None))
            model = (
                known.spaces[0] if known else preset_models()[0]
            )  # one space is written, so one is embedded
        dataset = self.load(data, model)
        files = export_vectors(dataset, dataset.space(), user_path(out))
        return Export(dataset.space(), len(dataset), files, dataset.failures)

    def dataset(self, name: str, version: int | None = None) -> Dataset:
        """A dataset as it was recorded: its latest version, or the given one."""
        dataset = find_dataset(self._layout, name.removeprefix(DATASET_PREFIX), version)
        if dataset is None:
            what = f"version {version} of a dataset" if version else "dataset"
            raise InputError(
                f"The store {self.path} has no {what} '{name}'; check --store and `embedstore ls`."
            )
        return dataset

    def datasets(self) -> list[Dataset]:
        return [self.dataset(name) for name in dataset_names(self._layout)]

    def usage(self) -> list[SpaceUsage]:
        """How much each space holds."""
        usage = []
        for record in self._layout.spaces.glob("*/space.json"):
            space = read_space(self._layout, record.parent.name)
            commits = SpaceFolder(self._layout, space).live_commits()
            usage.append(
                SpaceUsage(space, sum(c.rows for c in commits), len(commits), sum(c.bytes for c in commits))
            )
        return sorted(usage, key=lambda row: (row.space.name, row.space.id))

    def verify(self) -> Verification:
        """Checks every committed file against its checksum, and every dataset against the vectors."""
        if not self.path.is_dir():
            raise InputError(f"There is no store at {self.path}; check --store.")
        return verify_store(self._layout, self.on_progress)

    def samples_folder(self) -> Path:
        """Where the demo may keep its images."""
        self._layout.create()
        return self._layout.samples

    def _still_covering(self, earlier: Dataset | None, embedded: list[Space], keys: Keys) -> list[Space]:
        """The spaces just embedded, and those of the earlier version that hold all the rows too."""
        names = {space.name for space in embedded}
        kept = [
            space
            for space in (earlier.spaces if earlier else ())
            if space in embedded
            or (space.name not in names and Snapshot(SpaceFolder(self._layout, space)).holds(keys).all())
        ]
        return list({space.id: space for space in [*kept, *embedded]}.values())

    def _resolve(self, models: Sequence[Model]) -> list[Space]:
        return list(dict.fromkeys(resolve_model(model, self._layout) for model in models))


def _as_list(models: Model | Sequence[Model] | None) -> list[Model]:
    return [models] if isinstance(models, str | Path | Space) else list(models or ())
