"""What the user may choose of an adaptation, and the defaults for the rest."""

from dataclasses import dataclass

from embedstore import InputError
from transfer_engine.training.settings import VIEWS, Settings, share_of
from transfer_engine.training.stages import SgdSchedule

METHODS = ("proxymix", "ssfa", "fixmatch")
TASKS = ("rotation", "contrastive", "entropy")
INPUTS = ("features", "pixels")

# The options that only some methods read.
READ_BY = {
    "proxies": ("proxymix",),
    "views": ("proxymix",),
    "task": ("ssfa",),
    "threshold": ("ssfa", "fixmatch"),
}

UNLABELLED_PER_LABELLED = 2
PROXYMIX_BATCH, PROXYMIX_EPOCHS, PROXYMIX_RATE = 32, 30, 1e-3
SCRATCH_RATE, PRETRAINED_RATE = 0.03, 0.003
# The pixels of unlabelled images that are shown in all, by whether the device is a CPU.
SHOWN_PIXELS = {True: 1.5e8, False: 5e10}
PROXYMIX_LEAST_SHOWN = 24_000  # as in the published Office-31 runs; its gains come late
MOST_FEATURE_ROWS = 200_000


@dataclass(frozen=True, kw_only=True)
class AdaptRecipe(Settings):
    """`epochs` and `batch_size` count unlabelled images. `on` defaults to features for a frozen backbone.

    `proxies` are so many for each class, and `views` those of each image that are cached. `task` is SSFA's
    auxiliary one, and `threshold` the confidence that a pseudo-label needs.
    """

    RANGES = Settings.RANGES | {"proxies": (1, 10**6), "views": VIEWS, "threshold": (0, 1)}

    method: str = "proxymix"
    on: str | None = None
    proxies: int | None = None
    views: int | None = None
    task: str | None = None
    threshold: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.check_choice("method", METHODS)
        self.check_choice("task", TASKS)
        if self.on not in (None, *INPUTS):
            raise InputError(f"--on must be {' or '.join(INPUTS)}, not '{self.on}'.")
        self.check_read(READ_BY, self.method)
        if self.on == "features" and self.method != "proxymix":
            raise InputError(f"--method {self.method} alters the images, so it cannot run --on features.")

    def proxies_for(self, images: int, classes: int) -> int:
        """The published 5 to 50, and never most of the images."""
        return self.proxies or max(1, min(max(5, images // (classes * 10)), 50, images // (2 * classes)))

    def schedule(
        self, images: int, pixels: int | None, pretrained: bool, is_cpu: bool, processes: int
    ) -> SgdSchedule:
        """`pixels` are those of an image, or None on features."""
        shown = MOST_FEATURE_ROWS if pixels is None else SHOWN_PIXELS[is_cpu] / pixels
        if self.method == "proxymix":
            shown = max(shown, PROXYMIX_LEAST_SHOWN)
            epochs = self.epochs or share_of(shown, images, 1 if images > 10**4 else 5, PROXYMIX_EPOCHS)
            return SgdSchedule(epochs, self.batch_for(PROXYMIX_BATCH, processes), self.rate or PROXYMIX_RATE)
        return SgdSchedule(
            self.epochs or share_of(shown, images, 1 if images > 10**4 else 5, 300),
            self.batch_for(64 if is_cpu else 128, processes),
            self.rate or (PRETRAINED_RATE if pretrained else SCRATCH_RATE),
            decay="cosine",
        )
