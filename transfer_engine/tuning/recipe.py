"""What the user may choose of a tuning, and the defaults for the rest."""

from dataclasses import dataclass
from typing import Any

from embedstore import InputError
from embedstore.backbones.tuned.record import Tuning
from transfer_engine.networks.students import StartingPoint
from transfer_engine.training.settings import IMAGE_SIZES, VIEWS, Settings

# From the fewest trained parameters to the most, roughly: `auto` settles a tie for the earlier one.
METHODS = ("linear", "vpt-shallow", "vpt-deep", "bias", "mlp", "adapter", "side", "partial", "full")
FROM_THE_CACHE = ("linear", "mlp")
PROMPTED = ("vpt-shallow", "vpt-deep")
FOR_VITS = (*PROMPTED, "adapter")
PLACEMENTS = ("prepend", "add", "pixels")
POOLS = {
    "cls": "patches",
    "mean": "patches",
    "prompts": "prompts",
    "all": "all",
}  # with the tokens left to pool

# The options that only some methods read.
READ_BY = {
    "prompts": PROMPTED,
    "prompt_depth": ("vpt-deep",),
    "placement": PROMPTED,
    "blocks": ("partial",),
    "layers": ("mlp",),
    "reduction": ("adapter",),
    "side": ("side",),
}

DEFAULT_SIDE = "mobilenetv3_small_100"
HEAD_RATE = 1e-3
RATES = {
    "vpt-shallow": 1e-2,
    "vpt-deep": 1e-2,
    "side": 1e-4,
    "partial": 1e-4,
    "full": 2e-5,
}  # any other's is the head's


@dataclass(frozen=True, kw_only=True)
class TuneRecipe(Settings):
    """`method` defaults to vpt-deep for a vision transformer, and else to partial.

    `prompts` are so many for each of the first `prompt_depth` blocks. `blocks` are those of `partial`,
    `layers` those of `mlp`, and `views` those of each image that are cached for the head.
    Unless `augment` is False, images are cropped and mirrored.
    """

    RANGES = Settings.RANGES | {
        "image_size": IMAGE_SIZES,
        "views": VIEWS,
        "prompts": (0, 1000),
        "prompt_depth": (1, 1000),
        "blocks": (1, 1000),
        "layers": (2, 20),
        "reduction": (1, 10_000),
    }

    method: str | None = None
    prompts: int | None = None
    prompt_depth: int | None = None
    placement: str | None = None
    pool: str | None = None
    blocks: int | None = None
    layers: int | None = None
    reduction: int | None = None
    side: str | None = None
    image_size: int | None = None
    views: int | None = None
    augment: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, choices in (("method", (*METHODS, "auto")), ("placement", PLACEMENTS), ("pool", POOLS)):
            self.check_choice(name, choices)
        if self.method is not None:
            self.check_options(self.method)
        if not self.augment and (self.views or 1) > 1:
            raise InputError("--no-augment shows only whole images; leave out --views.")
        if self.method == "auto" and self.rate is not None:
            raise InputError("No one rate suits every method; leave out --rate, or name a --method.")
        if self.placement == "add" and self.prompts is not None:
            raise InputError("--placement add gives each patch one prompt; leave out --prompts.")
        if self.pool in ("prompts", "all") and (self.placement == "add" or self.prompts == 0):
            raise InputError(
                f"--pool {self.pool} needs prompts that are tokens of their own; pool cls or mean."
            )

    def check_options(self, method: str) -> None:
        self.check_read({} if method == "auto" else READ_BY, method)
        if self.pool in ("prompts", "all") and method not in PROMPTED:
            raise InputError(f"--pool {self.pool} goes with --method {' or '.join(PROMPTED)}, not {method}.")

    def tuning(self, method: str, side: StartingPoint | None = None) -> Tuning:
        fields: dict[str, Any] = {"method": "frozen" if method in FROM_THE_CACHE else method}
        if method in PROMPTED:
            fields = {
                "method": "prompts",
                "prompts": 0 if self.placement == "add" else 10 if self.prompts is None else self.prompts,
                "depth": self.prompt_depth if method == "vpt-deep" else 1,
                "placement": self.placement or "prepend",
                "pooled": POOLS[self.pool or "cls"],
            }
        elif method == "partial":
            fields["blocks"] = self.blocks or 1
        elif method == "adapter":
            fields["reduction"] = self.reduction or 64
        elif method == "side" and side is not None:
            fields |= {"side": side.architecture, "side_options": side.options}
        return Tuning(**fields)
