"""Sorting a run's images into one folder per cluster."""

import itertools
from dataclasses import dataclass
from pathlib import Path

from embedstore import InputError, Progress, Store
from embedstore.exchange.image_files import as_file
from embedstore.images.decoding import UnreadableImageError
from embedstore.io import places
from embedstore.io.files import user_path
from embedstore.io.outputs import check_output_folder, output_folder
from embedstore.io.remote import is_url
from embedstore.sources.rows import Failure
from embedstore.store.datasets import as_name
from turtle_engine.runs.run import Run

OUTPUT_KIND = "organized"


@dataclass(frozen=True)
class Organized:
    """`folders` gives the number of images in each; `skipped` have changed or gone since the run."""

    folders: dict[str, int]
    skipped: list[Failure]


def organize(
    run: str | Path | Run, out: str | Path, *, copy: bool = False, store: Store | None = None
) -> Organized:
    """Fills `out` with links to the images, or with copies. Only a local file can be linked to."""
    run, out = Run.open(run), user_path(out)
    store = store or Store(run.store)
    dataset = run.open_dataset(store)
    if dataset.root is None:
        raise InputError(
            f"The dataset '{dataset.name}' was imported as vectors and has no images to organize."
        )
    if dataset.source and places.is_gone(dataset.root):
        raise InputError(
            f"{dataset.root} is gone; if it moved, run `embedstore relocate {dataset.name} NEW`."
        )
    home, parent = out.resolve(), dataset.parent()
    source = (dataset if parent is None else parent).source or dataset.root
    if home.is_relative_to(source) or Path(dataset.root).is_relative_to(home):
        raise InputError(f"{out} lies inside or around the images' source {source}; choose another --out.")

    digits = len(str(run.n_clusters - 1))
    folders = [
        f"{c.cluster:0{digits}}" + ("" if c.name_source == "number" else f"-{as_name(c.name)}")
        for c in run.clusters
    ]
    sizes, skipped = dict.fromkeys(folders, 0), []
    taken: set[str] = set()
    # An earlier copy may be replaced only once its original has been seen.
    copies = {
        checksum: name
        for name, checksum in check_output_folder(out, OUTPUT_KIND)
        if not (out / name).is_symlink()
    }
    with output_folder(out, OUTPUT_KIND) as staging:
        for row, cluster in enumerate(run.clusters_of(dataset)):
            try:
                name, data = as_file(dataset, row)
            except UnreadableImageError as error:
                skipped.append(Failure(dataset.keys[row], str(error)))
                continue
            file = dataset.image_file(row)
            original = None if file is None or is_url(file) else Path(file)
            if original and original.resolve().is_relative_to(home):
                raise InputError(f"{original} is a link into {out}; choose another --out.")
            copies.pop(dataset.column("hash")[row].as_py().hex(), None)
            name = original.name if original else name
            target = staging / _free_name(Path(folders[cluster], name), row, taken)
            target.parent.mkdir(exist_ok=True)
            if copy or original is None:
                target.write_bytes(data)
            else:
                target.symlink_to(original)
            sizes[folders[cluster]] += 1
            store.on_progress(Progress("Organizing", row + 1, len(dataset)))
        if copies:
            raise InputError(
                f"{out / min(copies.values())} may be the only copy of its image; choose another --out."
            )
        if len(skipped) == len(dataset):
            raise InputError(f"None of the images in {source} is as the run saw it; run `discover` again.")
    return Organized(sizes, skipped)


def _free_name(path: Path, row: int, taken: set[str]) -> Path:
    """Ignores case, as many file systems do."""
    others = (path.with_stem(f"{path.stem}-{number}") for number in itertools.count(row))
    free = next(name for name in itertools.chain([path], others) if str(name).casefold() not in taken)
    taken.add(str(free).casefold())
    return free
