"""What archives and Parquet files of images have in common."""

import struct
import tarfile
import zipfile
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from embedstore.errors import InputError
from embedstore.io import places
from embedstore.sources.parts import Image, Part, Sidecar
from embedstore.sources.rows import cannot_read

_DAMAGE = (
    tarfile.TarError,
    zipfile.BadZipFile,
    pa.ArrowException,
    struct.error,
    ValueError,
    NotImplementedError,  # zipfile's word for a version number that it does not know
    RecursionError,  # tarfile calls itself for each extended header in a row
)


@dataclass
class Container(Part):
    """A file that holds images. `path` is relative to `root`, and empty if the file is the whole source."""

    root: str
    path: str
    status: places.Status

    def __post_init__(self) -> None:
        self.id = self.path
        self.prefix = self.path and f"{self.path}/"
        self.address = places.join(self.root, self.path)

    def size(self) -> tuple[int, int]:
        return 0, self.status.size

    def stamps(self) -> list[str]:
        return [self.status.stamp]

    def members(self, stamps: list[str], earlier: pa.Table | None) -> Iterator[Image | Sidecar]:
        """What comes before a fault is kept, and a last row, named for the whole file, tells of it."""
        whole = self._whole()
        try:
            yield from self._members()
        except InputError:
            raise
        except OSError as error:
            yield whole._replace(failure=cannot_read(error), may_pass=True)
        except _DAMAGE as error:
            yield whole._replace(failure=f"it is damaged or cut short, so images may be missing ({error})")

    def _whole(self) -> Image:
        return Image("" if self.path else places.split(self.address)[1], self.path)

    @abstractmethod
    def _members(self) -> Iterator[Image | Sidecar]: ...
