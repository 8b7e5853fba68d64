"""What the user may choose of a distillation, and the defaults for the rest."""

import math
from dataclasses import dataclass
from typing import Literal

from embedstore import InputError
from transfer_engine.networks.blueprint import Task
from transfer_engine.training.stages import Schedule

DEFAULT_STUDENT = "mobilenetv4_conv_small"
MOST_VIEWS = 1000
MOST_HEAD_ROWS = 20_000  # beyond that many, views add nothing to a head but time
IMAGE_SIZES = (32, 2048)
SIZE_STEP = 32  # the stride of most networks

PRETRAINED_RATE, SCRATCH_RATE = 6e-4, 2e-3
GENTLE = {"classification": 0.02, "segmentation": 0.1}  # the share of the rate at which the last stage runs
TEMPERATURES = {"classification": 4.0, "segmentation": 1.0}

Target = Literal["predictions", "image", "patch", "contrastive"]

# What the student matches on the transfer set, if anything.
METHODS: dict[str, Target | None] = {
    "task": "predictions",
    "agnostic-image": "image",
    "agnostic-patch": "patch",
    "agnostic-contrastive": "contrastive",
    "scratch": None,
    "finetune": None,
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """Whatever is None is chosen to suit the data and the device.

    `epochs` are over the transfer set and `finetune_epochs` over the labels. `image_size` is the longer side
    of the student's input, and `batch_size` is that of all processes together.
    """

    method: str = "task"
    student: str | None = None
    pretrained: bool | None = None
    image_size: int | None = None
    views: int | None = None
    epochs: int | None = None
    finetune_epochs: int | None = None
    batch_size: int | None = None
    rate: float | None = None
    temperature: float | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise InputError(f"There is no method '{self.method}'; choose from {', '.join(METHODS)}.")
        if (self.method, self.pretrained) in (("scratch", True), ("finetune", False)):
            flag = "--pretrained" if self.pretrained else "--no-pretrained"
            raise InputError(f"--method {self.method} and {flag} contradict each other; give only one.")
        if self.target is None and (self.epochs is not None or self.finetune_epochs == 0):
            raise InputError(
                f"--method {self.method} trains on the labels alone; set --finetune-epochs, to 1 or more."
            )
        if self.target != "predictions" and self.finetune_epochs == 0:
            raise InputError(
                f"With --method {self.method} the head learns only from the labels; "
                "--finetune-epochs cannot be 0."
            )
        ranges = {
            "image_size": IMAGE_SIZES,
            "views": (1, MOST_VIEWS),
            "epochs": (1, 10**6),
            "finetune_epochs": (0, 10**6),
            "batch_size": (2, 2**16),
            "rate": (1e-8, 10),
            "temperature": (0.01, 100),
            "seed": (0, 2**32 - 1),
        }
        for name, (least, most) in ranges.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise InputError(
                    f"--{name.replace('_', '-')} must be from {least:,} to {most:,}, not {value}."
                )

    @property
    def target(self) -> Target | None:
        return METHODS[self.method]

    @property
    def is_pretrained(self) -> bool:
        return self.method != "scratch" if self.pretrained is None else self.pretrained


@dataclass(frozen=True)
class Budget:
    """What a device can do in reasonable time. None of it is timed, so that a seed gives the same result."""

    longest_side: int
    batch_size: int
    teacher_passes: int  # views of transfer images, in all
    views: tuple[int, int]
    shown_pixels: float  # to the student, on the transfer set
    transfer_size: int
    least_steps: int = 0  # however large the images


BUDGETS: dict[tuple[Task, bool], Budget] = {  # by the task, and whether the device is a CPU
    ("classification", True): Budget(128, 64, 18_000, (2, 16), 4e8, 5_000, least_steps=1200),
    ("classification", False): Budget(256, 256, 4_000_000, (8, 64), 4e11, 50_000),
    ("segmentation", True): Budget(256, 8, 2_400, (2, 16), 3e8, 1_000),
    ("segmentation", False): Budget(512, 16, 50_000, (4, 32), 1e11, 20_000),
}


@dataclass(frozen=True)
class Plan:
    """A recipe with nothing left open. A stage that is not run has no schedule."""

    size: tuple[int, int]
    views: int
    head_views: int
    label_views: int
    temperature: float
    head: Schedule | None
    transfer: Schedule | None
    labels: Schedule | None


def student_size(recipe: Recipe, task: Task, budget: Budget, usual: tuple[float, float]) -> tuple[int, int]:
    """`usual` is the (height, width) of the images. Only a classifier's input is made square."""
    sides = usual if task == "segmentation" else (math.sqrt(usual[0] * usual[1]),) * 2
    longest = recipe.image_size or min(max(_in_steps(max(sides)), 2 * SIZE_STEP), budget.longest_side)
    height, width = (
        longest if side == max(sides) else min(longest, _in_steps(longest * side / max(sides)))
        for side in sides
    )
    return height, width


def make_plan(
    recipe: Recipe,
    task: Task,
    budget: Budget,
    size: tuple[int, int],
    labelled: int,
    transfer: int,
    processes: int,
) -> Plan:
    """`labelled` and `transfer` count images."""
    batch = recipe.batch_size or budget.batch_size * processes
    if batch < 2 * processes or batch % processes:
        raise InputError(
            f"--batch-size is shared among {processes} processes; give a multiple of that, "
            f"from {2 * processes}."
        )
    showings = max(budget.shown_pixels / math.prod(size), budget.least_steps * budget.batch_size)
    rate = recipe.rate or (PRETRAINED_RATE if recipe.is_pretrained else SCRATCH_RATE)
    head = on_transfer = on_labels = None
    if task == "segmentation":
        head = Schedule(_each(100 * batch, labelled, 2, 40), batch, SCRATCH_RATE)
    if recipe.target is not None:
        patience = 1 if recipe.is_pretrained else 3
        on_transfer = Schedule(recipe.epochs or _each(patience * showings, transfer, 5, 200), batch, rate)
    if labelled and recipe.target != "predictions":
        on_labels = Schedule(recipe.finetune_epochs or _each(showings / 3, labelled, 10, 300), batch, rate)
    elif labelled and recipe.finetune_epochs != 0:  # the student knows the task, and must not forget it
        epochs = recipe.finetune_epochs or _each(50 * batch, labelled, 2, 20)
        on_labels = Schedule(epochs, batch, rate * GENTLE[task])
    return Plan(
        size=size,
        views=recipe.views or _each(budget.teacher_passes, transfer or labelled, *budget.views),
        head_views=_each(min(budget.teacher_passes / 7, MOST_HEAD_ROWS), labelled, 1, 8) if labelled else 0,
        label_views=min(on_labels.epochs, 64) if on_labels else 0,  # these cost no pass of the teacher
        temperature=recipe.temperature or TEMPERATURES[task],
        head=head,
        transfer=on_transfer,
        labels=on_labels,
    )


def _each(total: float, images: int, least: int, most: int) -> int:
    """An image's share of the total, within bounds."""
    return min(max(round(total / images), least), most)


def _in_steps(side: float) -> int:
    return SIZE_STEP * max(1, round(side / SIZE_STEP))
