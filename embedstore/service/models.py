"""The models that a server offers, and the names by which requests know them."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from embedstore.backbones.catalogue import preset_models
from embedstore.errors import InputError
from embedstore.spaces import Space
from embedstore.store.datasets import Dataset
from embedstore.store.store import Model, Store


class Models:
    """The operator's, and any other in which a dataset is embedded. No name holds a path, or means two."""

    def __init__(self, store: Store, chosen: Sequence[Model] | None) -> None:
        self._store, spaces = store, store.spaces_of(chosen or preset_models())
        self._chosen = {_short_name(space): space for space in spaces}
        if len(self._chosen) < len(spaces):
            raise InputError("Two models are in folders of the same name; rename one.")
        self.offered = self.look_again()

    def look_again(self) -> dict[str, Space]:
        held = (space for dataset in self._store.datasets() for space in dataset.spaces if space.backbone)
        others = [space for space in dict.fromkeys(held) if space not in self._chosen.values()]
        uses = Counter([*self._chosen, *map(_short_name, others)])
        self.offered = self._chosen | {
            name if uses[name := _short_name(space)] == 1 else f"{name}-{space.id[:6]}": space
            for space in others
        }
        return self.offered

    async def named(self, name: str | None) -> Space:
        """Without a name, the first."""
        name = name or next(iter(self._chosen))
        offered = self.offered
        if name not in offered and name not in (offered := await asyncio.to_thread(self.look_again)):
            raise InputError(
                f"This server has no model '{name}'; it has {', '.join(offered)}, "
                "and the operator can add one with --model."
            )
        return offered[name]

    def name_of(self, space: Space) -> str:
        if space.backbone is not None and space not in self.offered.values():
            self.look_again()
        return next((name for name, other in self.offered.items() if other == space), _short_name(space))

    def of_dataset(self, dataset: Dataset, name: str) -> Space:
        held = {self.name_of(space): space for space in dataset.spaces}
        if name not in held:
            raise InputError(
                f"The dataset '{dataset.name}' has no vectors of '{name}'; it has {', '.join(held)}."
            )
        return held[name]


def _short_name(space: Space) -> str:
    return (Path(space.name).name or Path(space.folder).name) if space.folder else space.name
