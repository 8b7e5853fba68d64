"""From unlabelled images to a backbone, in a folder that `--model` and `--student` can name."""

import json
import math
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import timm
from safetensors.torch import save

from embedstore import InputError, Store
from embedstore.io.files import user_path
from embedstore.io.outputs import check_output_folder, output_folder
from embedstore.sources.rows import Failure
from embedstore.store.store import Data
from transfer_engine.examples.feeds import in_turn, whole_images
from transfer_engine.examples.gathering import described, gathering_pixels
from transfer_engine.examples.sizes import input_size
from transfer_engine.networks.students import StartingPoint, Student
from transfer_engine.pretraining.hybrid import CONTRASTIVE_SHARE, Hybrid
from transfer_engine.pretraining.report import render_report
from transfer_engine.training.checkpoints import Checkpoints, for_saving
from transfer_engine.training.loop import Trainer, seeded
from transfer_engine.training.settings import IMAGE_SIZES, Settings, refuse_to_replace, share_of
from transfer_engine.training.stages import Schedule, Stage
from transfer_engine.training.team import joined

FORMAT_VERSION = 1
OUTPUT_KIND = "pretrained"
DEFAULT_NETWORK = "vit_tiny_patch16_224"
# By whether the device is a CPU: the longest side, a batch for each process, and the images shown in all.
BUDGETS = {True: (64, 64, 50_000), False: (224, 256, 50_000_000)}
SCRATCH_RATE, PRETRAINED_RATE = 1e-3, 1e-4
LEAST_PATCHES_A_SIDE = 8


@dataclass(frozen=True, kw_only=True)
class PretrainRecipe(Settings):
    """`contrastive` is that loss's share, the paper's lambda. `patch_size` and `depth` reshape a ViT."""

    RANGES = Settings.RANGES | {
        "contrastive": (0, 1),
        "image_size": IMAGE_SIZES,
        "patch_size": (2, 64),
        "depth": (1, 100),
    }

    contrastive: float = CONTRASTIVE_SHARE
    student: str | None = None
    pretrained: bool = False
    image_size: int | None = None
    patch_size: int | None = None
    depth: int | None = None


@dataclass(frozen=True)
class Pretrained:
    """The content of pretraining.json, with the folder and the files that could not be read."""

    path: Path
    data: dict[str, Any]
    settings: dict[str, Any]
    stages: list[dict[str, Any]]
    skipped: list[Failure] = field(default_factory=list)

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "data": self.data,
            "settings": self.settings,
            "stages": self.stages,
        }


def pretrain(
    data: Data, out: str | Path, *, recipe: PretrainRecipe | None = None, store: Store | None = None
) -> Pretrained:
    """Trains a timm network without labels, into the folder `out`. After a kill, the same call goes on."""
    recipe, folder, store = recipe or PretrainRecipe(), user_path(out), store or Store()
    check_output_folder(folder, OUTPUT_KIND)
    refuse_to_replace(folder, [recipe.student])
    with joined(store.device) as team, gathering_pixels(store := team.own_store(store)) as gathering:
        longest, batch, shown = BUDGETS[team.device.type == "cpu"]
        start = StartingPoint.named(recipe.student or DEFAULT_NETWORK, recipe.pretrained, store)
        examples = gathering.still_there(gathering.load(data))
        if len(examples) < 2:
            raise InputError(f"'{examples.dataset.name}' has only one usable image; pretraining needs many.")
        size = input_size(examples, "classification", recipe.image_size, longest)
        schedule = Schedule(
            recipe.epochs or share_of(shown, len(examples), 1, 300),
            recipe.batch_for(batch, team.size),
            recipe.rate or (PRETRAINED_RATE if recipe.pretrained else SCRATCH_RATE),
        )
        with seeded(team.device, recipe.seed):
            student = _reshaped(start, recipe, size[0]).student("classification", 1, size)
            objective = Hybrid(student, recipe.contrastive)
        settings = {
            "contrastive": recipe.contrastive,
            "student": start.architecture,
            "options": student.blueprint.options,
            "pretrained": start.identity,
            "size": size,
            "seed": recipe.seed,
            "plan": asdict(schedule),
        }
        record: dict[str, Any] = {"data": described(images=examples), "settings": settings}
        trainer = Trainer(team, Checkpoints.of(folder, record), recipe.seed, store.on_progress)
        feed = whole_images(examples, student.blueprint.preprocessing, store.on_progress)
        history = trainer.train(Stage("Pretraining", objective, len(examples), in_turn([feed], 1), schedule))
        result = Pretrained(folder, record["data"], settings, [history.thinned()], gathering.skipped)

        def finish() -> None:
            with output_folder(folder, OUTPUT_KIND) as staging:
                _save_for_timm(student, staging)
                (staging / "report.html").write_text(
                    render_report(result.to_json(), objective, examples), encoding="utf-8"
                )
                (staging / "pretraining.json").write_text(
                    json.dumps(result.to_json(), indent=2), encoding="utf-8"
                )
            trainer.checkpoints.discard()

        team.from_leader(finish)
        return result


def _reshaped(start: StartingPoint, recipe: PretrainRecipe, side: int) -> StartingPoint:
    """On small images the default network gets small patches, or there would be too few to hide."""
    patch = recipe.patch_size
    if patch is None and recipe.student is None and not recipe.pretrained:
        patch = min(16, 2 ** math.floor(math.log2(side / LEAST_PATCHES_A_SIDE)))
    shape = {name: value for name, value in (("patch_size", patch), ("depth", recipe.depth)) if value}
    if shape and (
        recipe.pretrained or not timm.models.is_model_in_modules(start.architecture, ["vision_transformer"])
    ):
        raise InputError(
            "--patch-size and --depth reshape a plain ViT with random weights; leave them out for this one."
        )
    if patch and side % patch:
        raise InputError(
            f"Patches of {patch} pixels do not fill {side}; give an --image-size that is a multiple."
        )
    return replace(start, options=start.options | shape)


def _save_for_timm(student: Student, folder: Path) -> None:
    plan = student.blueprint
    record = {
        "input_size": [3, *plan.size],
        "crop_pct": 1.0,
        "interpolation": "bicubic",
        "mean": plan.mean,
        "std": plan.std,
        "num_classes": 0,
    }
    config = {"architecture": plan.architecture, "model_args": plan.options, "pretrained_cfg": record}
    (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
    (folder / "model.safetensors").write_bytes(save(for_saving(student.body.state_dict())))
