"""What the user may choose of a distillation, and the defaults for the rest."""

import math
from dataclasses import dataclass
from typing import Literal

from embedstore import InputError
from transfer_engine.networks.blueprint import Task
from transfer_engine.training.frozen import dense_head_schedule
from transfer_engine.training.settings import IMAGE_SIZES, VIEWS, Settings, share_of
from transfer_engine.training.stages import Schedule

DEFAULT_STUDENT = "mobilenetv4_conv_small"
MOST_HEAD_ROWS = 20_000  # beyond that many, views add nothing to a head but time

PRETRAINED_RATE, SCRATCH_RATE = 6e-4, 2e-3
GENTLE = {"classification": 0.02, "segmentation": 0.1}  # the share of the rate at which the last stage runs
TEMPERATURES = {"classification": 4.0, "segmentation": 1.0}

Target = Literal["predictions", "image", "patch", "contrastive", "itself"]

# What the student matches on the transfer set, if anything.
METHODS: dict[str, Target | None] = {
    "task": "predictions",
    "agnostic-image": "image",
    "agnostic-patch": "patch",
    "agnostic-contrastive": "contrastive",
    "self-supervised": "itself",
    "scratch": None,
    "finetune": None,
}


@dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    """`epochs` are over the transfer set and `finetune_epochs` over the labels.

    `image_size` is the longer side of the student's input.
    """

    RANGES = Settings.RANGES | {
        "image_size": IMAGE_SIZES,
        "views": VIEWS,
        "finetune_epochs": (0, 10**6),
        "temperature": (0.01, 100),
    }

    method: str = "task"
    student: str | None = None
    pretrained: bool | None = None
    image_size: int | None = None
    views: int | None = None
    finetune_epochs: int | None = None
    temperature: float | None = None

    def __post_init__(self) -> None:
        self.check_choice("method", METHODS)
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
        super().__post_init__()

    @property
    def target(self) -> Target | None:
        return METHODS[self.method]

    @property
    def is_pretrained(self) -> bool:
        return (
            self.method not in ("scratch", "self-supervised") if self.pretrained is None else self.pretrained
        )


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
    batch = recipe.batch_for(budget.batch_size, processes)
    showings = max(budget.shown_pixels / math.prod(size), budget.least_steps * budget.batch_size)
    rate = recipe.rate or (PRETRAINED_RATE if recipe.is_pretrained else SCRATCH_RATE)
    head = on_transfer = on_labels = None
    if task == "segmentation":
        head = dense_head_schedule(labelled, batch)
    if recipe.target is not None:
        patience = 1 if recipe.is_pretrained else 3
        on_transfer = Schedule(recipe.epochs or share_of(patience * showings, transfer, 5, 200), batch, rate)
    if labelled and recipe.target != "predictions":
        on_labels = Schedule(recipe.finetune_epochs or share_of(showings / 3, labelled, 10, 300), batch, rate)
    elif labelled and recipe.finetune_epochs != 0:  # the student knows the task, and must not forget it
        epochs = recipe.finetune_epochs or share_of(50 * batch, labelled, 2, 20)
        on_labels = Schedule(epochs, batch, rate * GENTLE[task])
    return Plan(
        size=size,
        views=recipe.views or share_of(budget.teacher_passes, transfer or labelled, *budget.views),
        head_views=share_of(min(budget.teacher_passes / 7, MOST_HEAD_ROWS), labelled, 1, 8)
        if labelled
        else 0,
        label_views=min(on_labels.epochs, 64) if on_labels else 0,  # these cost no pass of the teacher
        temperature=recipe.temperature or TEMPERATURES[task],
        head=head,
        transfer=on_transfer,
        labels=on_labels,
    )
