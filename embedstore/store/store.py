"""The public face of a store."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from embedstore.backbones.catalogue import preset_models
from embedstore.backbones.names import resolve_model
from embedstore.errors import InputError
from embedstore.exchange.exporting import check_export_path, export_vectors
from embedstore.exchange.importing import import_vectors
from embedstore.extraction.additions import embed_images, embed_views, record_views
from embedstore.extraction.embedding import Embedding
from embedstore.extraction.job import Job, Outcome, Work
from embedstore.extraction.shares import Shard
from embedstore.extraction.spreading import run_on_cluster
from embedstore.extraction.tasks import Target
from embedstore.extraction.texts import embed_texts
from embedstore.io import places
from embedstore.io.files import user_path
from embedstore.io.remote import is_url
from embedstore.maintenance.compaction import merge_small_segments
from embedstore.maintenance.relocation import relocate
from embedstore.maintenance.removal import remove_dataset, remove_space, remove_unused
from embedstore.maintenance.repair import repair as repair_store
from embedstore.maintenance.tidying import Tidying, lease, tidy
from embedstore.maintenance.verify import Inspection, Verification
from embedstore.progress import OnProgress, ignore_progress
from embedstore.sources.parts import MAX_FILE_BYTES
from embedstore.sources.rows import Failure
from embedstore.spaces import FAST_SUFFIX, Space
from embedstore.store.datasets import Dataset, find_dataset, latest_datasets
from embedstore.store.layout import FORMAT_VERSION, Layout, default_address
from embedstore.store.naming import (
    DATASET_PREFIX,
    dataset_named,
    looks_like_a_source,
    name_for_source,
    source_is_gone,
)
from embedstore.store.segments import SpaceFolder, space_folders
from embedstore.views import WHOLE_IMAGE, View

Model = str | Path | Space
Data = str | Path | Dataset

VIEWS_AT_ONCE = 16  # an image waits in the pipeline with the pixels of all its views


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
    """Vectors, each computed once, in a folder or a bucket. It is created by the first write.

    `path` defaults to $EMBEDSTORE_HOME, else the user's data folder. Models run on `device` (default: every
    GPU, else the best present), `batch_size` images at a time, or on the Ray cluster at the address `ray`.
    `on_progress` hears about all long work.
    """

    def __init__(
        self,
        path: str | Path | None = None,
        *,
        device: str | None = None,
        batch_size: int | None = None,
        ray: str | None = None,
        on_progress: OnProgress = ignore_progress,
    ) -> None:
        if batch_size is not None and batch_size < 1:
            raise InputError(f"The batch size must be at least 1, not {batch_size}.")
        self.layout = Layout(path or default_address())
        self.address = self.layout.address
        self.format_version = FORMAT_VERSION
        self.device = device
        self.batch_size = batch_size
        self.ray = ray
        self.on_progress = on_progress

    def __repr__(self) -> str:
        return f"Store({self.address!r})"

    def embed(
        self,
        source: str | Path,
        models: Model | Sequence[Model] | None = None,
        *,
        name: str | None = None,
        views: Sequence[View] = (),
        shard: str | tuple[int, int] | None = None,
    ) -> Dataset:
        """Computes what the store lacks of a source's images, and records the source as a dataset.

        `views` are crops to embed beside the whole image. With `shard`, as "I/N" or (I, N), this call does
        its part of the work, and the dataset is complete once all N have.
        """
        if not str(source):
            raise InputError("The source is an empty string; give a folder of images.")
        if shard is not None and self.ray:
            raise InputError("--shard and --ray both divide the work; give only one.")
        part, address = Shard.parse(shard), places.absolute(source)
        spaces = list(map(_computable, self.spaces_of(as_list(models) or preset_models())))
        record_views(self.layout, views)
        targets = [Target(space, view) for space in spaces for view in dict.fromkeys([WHOLE_IMAGE, *views])]
        return Embedding(self.layout, address, name, targets, part).run(self._do)

    def load(self, data: Data, models: Model | Sequence[Model] | None = None) -> Dataset:
        """A source or a dataset's name, with `spaces` just those of `models`; what is missing is embedded.

        Without `models`, a source gets the default ones and a dataset keeps its own.
        """
        wanted = as_list(models)
        dataset = data if isinstance(data, Dataset) else dataset_named(self.layout, data)
        if dataset is None:
            return self.embed(str(data), wanted)
        if dataset.selected_from and dataset.root is not None and wanted:
            dataset = replace(dataset, spaces=tuple(self.spaces_of(wanted)))
            self.embed_views(dataset, [WHOLE_IMAGE])
            return dataset
        if dataset.source is None:
            spaces = [dataset.space(m if isinstance(m, Space) else str(m)) for m in wanted or dataset.spaces]
            return replace(dataset, spaces=tuple(dict.fromkeys(spaces)))

        twins = {space.name + FAST_SUFFIX for space in dataset.spaces}  # an exact space outranks its fast one
        spaces = self.spaces_of(wanted or [space for space in dataset.spaces if space.name not in twins])
        names_the_source_too = isinstance(data, str) and looks_like_a_source(data)
        can_be_completed = not dataset.complete and not (len(dataset) and source_is_gone(dataset))
        if names_the_source_too or can_be_completed or not set(spaces) <= set(dataset.spaces):
            return self.embed(dataset.source, spaces, name=dataset.name)
        return replace(dataset, spaces=tuple(spaces))

    def spaces_of(self, models: Sequence[Model]) -> list[Space]:
        return list(dict.fromkeys(resolve_model(model, self.layout) for model in models))

    def embed_texts(self, texts: Sequence[str], model: Model) -> np.ndarray:
        """Vectors from a CLIP model's text tower, one row a text. They are cached as images' are."""
        return embed_texts(
            self.layout, texts, resolve_model(model, self.layout), self.device, self.on_progress
        )

    def embed_images(self, files: Sequence[str | Path], model: Model) -> np.ndarray:
        """One row for each of a few image files, which need belong to no dataset. They are cached too."""
        space = _computable(resolve_model(model, self.layout))
        try:
            images = {str(file): places.read(places.absolute(file), MAX_FILE_BYTES) for file in files}
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        vectors = dict(
            zip(images, embed_images(SpaceFolder(self.layout, space), images, self.device), strict=True)
        )
        return np.array([vectors[str(file)] for file in files])

    def embed_views(self, dataset: Dataset, views: Sequence[View], rows: np.ndarray | None = None) -> None:
        """Computes what the store lacks of these crops of all or some rows. The dataset stays as it is."""
        for space, start in itertools.product(dataset.spaces, range(0, len(views), VIEWS_AT_ONCE)):
            some = views[start : start + VIEWS_AT_ONCE]
            embed_views(
                dataset, _computable(space), some, rows, self.device, self.batch_size, self.on_progress
            )

    def import_vectors(
        self, file: str | Path, *, name: str, space: str, column: str | None = None
    ) -> Dataset:
        """Takes in .npy, Parquet or a clip-retrieval folder. A second space for one `name` joins by key."""
        if is_url(str(file)):
            raise InputError("Vectors are imported from the local disk; download them first.")
        return import_vectors(self.layout, user_path(file), name, space, column, self.on_progress)

    def export(self, data: Data, out: str | Path, model: Model | None = None) -> Export:
        """Writes one space (default: the first) to .parquet, .npy, or a folder for clip-retrieval."""
        check_export_path(user_path(out))
        if model is None and not isinstance(data, Dataset) and dataset_named(self.layout, data) is None:
            # One space is written, so one is embedded.
            known = find_dataset(self.layout, name_for_source(self.layout, places.absolute(data), None))
            model = preset_models()[0] if known is None else known.spaces[0]
        dataset = self.load(data, model)
        files = export_vectors(dataset, dataset.space(), user_path(out))
        return Export(dataset.space(), len(dataset), files, dataset.failures)

    def dataset(self, name: str, version: int | None = None) -> Dataset:
        """A dataset's latest version, or the given one with its source where that is now."""
        dataset = find_dataset(self.layout, name.removeprefix(DATASET_PREFIX), version)
        if dataset is None:
            what = f"version {version} of a dataset" if version else "dataset"
            raise InputError(
                f"The store {self.address} has no {what} '{name}'; check --store and `embedstore ls`."
            )
        return dataset if version is None else dataset.moved_with(self.dataset(name))

    def datasets(self) -> list[Dataset]:
        return latest_datasets(self.layout)

    def relocate(self, name: str, source: str | Path) -> Dataset:
        """Points a dataset at a copy of its source, once a sample of the images there has been checked."""
        while (moved := relocate(self.dataset(name), places.absolute(source))) is None:
            pass
        return moved

    def usage(self) -> list[SpaceUsage]:
        """How much each space holds."""
        usage = [
            SpaceUsage(
                folder.space, sum(c.rows for c in commits), len(commits), sum(c.bytes for c in commits)
            )
            for folder in space_folders(self.layout)
            if (commits := folder.live_commits())
        ]
        return sorted(usage, key=lambda row: (row.space.name, row.space.id))

    def verify(self, *, repair: bool = False, drop_imported: bool = False) -> Verification:
        """Checks every committed file against its checksum, and every dataset against the vectors.

        `repair` drops what is damaged, for the next run to compute again. Imported vectors cannot be
        computed, so they stay unless `drop_imported` is set too.
        """
        if drop_imported and not repair:
            raise InputError("--drop-imported goes with --repair.")
        self.layout.require()
        if not repair:
            return Inspection(self.layout, self.on_progress).result()
        with lease(self.layout, self.on_progress):
            return repair_store(self.layout, drop_imported, self.on_progress)

    def compact(self) -> Tidying:
        """Merges small segments, and deletes what killed commands left behind."""

        def merge() -> None:
            for folder in space_folders(self.layout):
                merge_small_segments(folder, self.on_progress)

        return tidy(self.layout, self.on_progress, merge)

    def remove(
        self, dataset: str | None = None, *, model: str | Space | None = None, unused: bool = False
    ) -> Tidying:
        """Removes a dataset with the vectors that no other names, one `model`'s, or all the `unused` ones."""
        if (dataset is not None) + (model is not None) + unused != 1:
            raise InputError("Name one thing to remove: a dataset, a space with --model, or --unused.")
        if dataset is not None:
            work = partial(remove_dataset, self.layout, self.dataset(dataset).name)
        elif model is not None:
            work = partial(remove_space, self.layout, self._held_space(model))
        else:
            work = partial(remove_unused, self.layout, self.on_progress)
        return tidy(self.layout, self.on_progress, work)

    def _do(self, work: Work) -> Outcome:
        if self.ray:
            return run_on_cluster(work, self.layout, self.ray, self.device, self.batch_size, self.on_progress)
        return Job(self.layout, work, self.on_progress).run(self.device, self.batch_size)

    def _held_space(self, model: str | Space) -> Space:
        spaces = [row.space for row in self.usage()]
        named = [space for space in spaces if model in (space, space.name, space.id)]
        named += [space for space in spaces if space.is_model_in(model) and space not in named]
        if len(named) != 1:
            problem = "More than one space is" if named else "No space is"
            raise InputError(f"{problem} called '{model}'; give its id, from `embedstore info`.")
        return named[0]


def _computable(space: Space) -> Space:
    if space.backbone is None:
        raise InputError(f"'{space.name}' was imported and cannot embed images; import their vectors too.")
    return space


def as_list(models: Model | Sequence[Model] | None) -> list[Model]:
    return [models] if isinstance(models, str | Path | Space) else list(models or ())
