"""From what the user calls a model to its space, without importing torch where that can be helped."""

import difflib
import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from embedstore.backbones.catalogue import catalogue
from embedstore.backbones.tuned.record import TunedModel
from embedstore.backbones.weights import LocalModel, current_revision
from embedstore.errors import InputError
from embedstore.io.files import content_id, printable, user_path
from embedstore.spaces import FAST_SUFFIX, PATCHES, Backbone, Space
from embedstore.store.layout import Layout


def resolve_model(model: str | Path | Space, layout: Layout) -> Space:
    """`model` is a catalogue name, `open_clip:ARCH/TAG`, `timm:NAME` or a local folder.

    After it may come @size=N, @layer=N,pool=P and @fast, in that order.
    """
    if isinstance(model, Space):
        return _where_last_seen(model, layout)
    name = str(model)
    if isinstance(model, str) and name.endswith(FAST_SUFFIX):
        return _fast(resolve_model(name.removesuffix(FAST_SUFFIX), layout))
    whole, _, options = name.rpartition("@")
    if isinstance(model, str) and whole and "=" in options and not user_path(name).is_dir():
        alter = _resized if options.startswith("size=") else _inner_layer
        return alter(resolve_model(whole, layout), options, layout)
    if isinstance(model, str) and (entry := catalogue().get(name)):
        if entry.revision:
            return entry.space(entry.revision)
        return _pinned(layout, name, lambda: entry.space(current_revision(entry.repository, entry.file)))
    if name.startswith(("open_clip:", "timm:")):
        return _pinned(layout, name, lambda: _describe_registered(name))
    if name and user_path(name).is_dir():
        folder = user_path(name).resolve()
        local = LocalModel.find(folder)
        tuned = TunedModel.read(folder) if local.library == "tuned" else None
        if tuned and tuned.tuning.method == "frozen" and tuned.base.network.pooling != PATCHES:
            return tuned.base
        identity = local.identity()
        space = _pinned(
            layout, identity, lambda: _tuned(tuned, identity) if tuned else _describe_local(local, identity)
        )
        if space.folder != str(folder):
            space = replace(space, folder=str(folder))
            layout.write_record(_pin_name(identity), space.to_json(), replace=True)
        return replace(space, name=printable(name))

    close = (
        [name.replace("/", ":", 1)]
        if name.startswith("timm/")
        else difflib.get_close_matches(name, catalogue(), 1)
    )
    hint = f"did you mean '{close[0]}'? " if close else ""
    raise InputError(
        f"There is no model '{name}': {hint}`embedstore models` lists the short names, "
        "and open_clip:ARCH/TAG, timm:NAME or a local folder names any other."
    )


def patch_space(space: Space, near: tuple[int, int], layout: Layout) -> Space:
    """The model's feature map of a whole view, squashed to about this size if the model takes any."""
    if space.network.layer != "last":
        raise InputError(f"Patch features are those of the last layer; name {space.name} without @layer.")
    size, entry = space.network.preprocessing.size, catalogue().get(space.name.removesuffix(FAST_SUFFIX))
    if entry and entry.patch and space.folder is None:
        scale = max(1, math.sqrt(math.prod(size) / math.prod(near)))
        size = (
            round(near[0] * scale / entry.patch) * entry.patch,
            round(near[1] * scale / entry.patch) * entry.patch,
        )
    recipe = replace(space.network.preprocessing, size=size, resize=size, fit="squash")
    unshaped = replace(
        space,
        name=f"{space.name} (patches, {size[1]}x{size[0]})",
        backbone=replace(space.network, preprocessing=recipe, pooling=PATCHES),
    )
    return _shaped(unshaped, layout)


def _inner_layer(space: Space, options: str, layout: Layout) -> Space:
    parts = options.split(",")
    chosen = dict(
        part.split("=") for part in parts if re.fullmatch(r"layer=[0-9]{1,4}|pool=(cls|mean)", part)
    )
    if len(chosen) < len(parts) or not space.network.is_whole:
        raise InputError(f"Write MODEL@layer=N,pool=mean or pool=cls, and any @fast last, not '@{options}'.")
    layer, pooling = str(int(chosen["layer"])) if "layer" in chosen else "last", chosen.get("pool", "cls")
    name = f"{space.name}@{'' if layer == 'last' else f'layer={layer},'}pool={pooling}"
    return _shaped(
        replace(space, name=name, backbone=replace(space.network, layer=layer, pooling=pooling)), layout
    )


def _resized(space: Space, option: str, layout: Layout) -> Space:
    if not (re.fullmatch(r"size=[0-9]{2,4}", option) and space.network.is_whole):
        raise InputError(f"Write MODEL@size=N, with N from 10 to 9999, before any other @, not '@{option}'.")
    recipe, side = space.network.preprocessing, int(option.removeprefix("size="))
    if recipe.size == (side, side):
        return space
    entry = catalogue().get(space.name)
    if entry and entry.patch and side % entry.patch:
        raise InputError(f"{space.name} takes multiples of {entry.patch} pixels, which {side} is not.")
    recipe = replace(recipe, size=(side, side), resize=(max(recipe.resize) * side // max(recipe.size),) * 2)
    sized = replace(
        space, name=f"{space.name}@size={side}", backbone=replace(space.network, preprocessing=recipe)
    )
    try:
        return _shaped(sized, layout)
    except InputError as error:
        raise InputError(
            f"{space.name} cannot take images of {side} pixels; leave its size as it is."
        ) from error


def _tuned(model: TunedModel, identity: str) -> Space:
    """One that was tuned on masks gives the mean of its patches, until those are asked for."""
    backbone = Backbone("tuned", model.tuning.method, identity, model.base.network.preprocessing)
    return Space(identity, model.base.shape[-1:], backbone)


def _shaped(space: Space, layout: Layout) -> Space:
    return replace(space, shape=_pinned(layout, space.id, lambda: _with_shape(space)).shape)


def _fast(space: Space) -> Space:
    """The model in 8-bit arithmetic, and on a smaller image where the catalogue says that it bears that."""
    recipe, entry = space.network.preprocessing, catalogue().get(space.name)
    if entry and entry.fast_size and space.folder is None:
        resize = recipe.resize[0] * entry.fast_size // entry.size
        recipe = replace(recipe, size=(entry.fast_size,) * 2, resize=(resize, resize))
    backbone = replace(space.network, preprocessing=recipe, int8=True)
    return replace(space, name=space.name + FAST_SUFFIX, backbone=backbone)


def _pinned(layout: Layout, name: str, describe: Callable[[], Space]) -> Space:
    """The store remembers what a name first meant, so a push to the hub cannot empty the cache."""
    with suppress(FileNotFoundError):
        return layout.read_record(_pin_name(name), Space.from_json)
    layout.write_record(_pin_name(name), describe().to_json())
    return layout.read_record(_pin_name(name), Space.from_json)


def _where_last_seen(space: Space, layout: Layout) -> Space:
    """Lets an old run or dataset find local weights that have moved, once the new folder has been used."""
    if space.folder is None or Path(space.folder).is_dir():
        return space
    return replace(space, folder=_pinned(layout, space.network.weights, lambda: space).folder)


def _pin_name(name: str) -> str:
    return f"models/{content_id(name)}.json"


def _describe_registered(name: str) -> Space:
    from embedstore.backbones.describe import describe_registered

    return describe_registered(name)


def _describe_local(local: LocalModel, identity: str) -> Space:
    from embedstore.backbones.describe import describe_local

    return describe_local(local, identity)


def _with_shape(space: Space) -> Space:
    from embedstore.backbones.describe import with_shape

    return with_shape(space)
