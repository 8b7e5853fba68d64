"""A bundle's folder, and its record."""

from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from embedstore.backbones.tuned.record import TunedModel
from embedstore.io.files import sha256_of, user_path
from embedstore.io.records import changed, read_folder_record
from embedstore.sources.rows import Failure
from transfer_engine.networks.blueprint import Blueprint, TunedBlueprint

if TYPE_CHECKING:
    from transfer_engine.networks.heads import Head
    from transfer_engine.networks.network import Network

# A student's bundle is as it was in version 1, and says so. Version 2 adds heads on backbones.
STUDENT_VERSION, FORMAT_VERSION = 1, 2
OUTPUT_KIND = "bundle"

RECORD = "bundle.json"
WEIGHTS = "model.safetensors"
ONNX = "model.onnx"
REPORT = "report.html"

Rival = Literal["teacher", "frozen", "source"]
RIVALS: dict[Rival, str] = {
    "teacher": "the teacher",
    "frozen": "the frozen backbone",
    "source": "the source model",
}


@dataclass(frozen=True)
class Bundle:
    """The content of bundle.json; docs/bundles.md describes each field.

    `skipped`, the files that could not be read, is set by the call that trained the model.
    """

    path: Path
    blueprint: Blueprint | TunedBlueprint
    classes: list[str]
    name_sources: list[str]
    mask_values: list[int] | None
    metrics: dict[str, Any]
    spaces: list[dict[str, Any]]
    data: dict[str, Any]
    settings: dict[str, Any]
    stages: list[dict[str, Any]]
    checksums: dict[str, str]
    notes: list[str]
    skipped: list[Failure] = field(default_factory=list, compare=False)

    @classmethod
    def open(cls, bundle: "str | Path | Bundle") -> "Bundle":
        if isinstance(bundle, Bundle):
            return bundle
        path = user_path(bundle)
        return read_folder_record(
            path / RECORD, "model bundle", "distill", FORMAT_VERSION, partial(cls._from_json, path)
        )

    @classmethod
    def _from_json(cls, path: Path, record: dict[str, Any]) -> Self:
        task, pixels = record.pop("task"), record.pop("preprocessing")
        blueprint: Blueprint | TunedBlueprint
        if head := record.pop("head", None):
            model = TunedModel.read(path)
            blueprint = TunedBlueprint(
                model, task, head["outputs"], head["hidden_layers"], head["bottleneck"]
            )
        else:
            network = record.pop("student")
            blueprint = Blueprint(
                network["architecture"],
                task,
                network["outputs"],
                (pixels["height"], pixels["width"]),
                pixels["fit"],
                tuple(network["mean"]),
                tuple(network["std"]),
                network["options"],
            )
        if not len(record["classes"]) == len(record["name_sources"]) == blueprint.classes:
            raise ValueError("each output needs a name")
        return cls(path, blueprint, **record)

    def to_json(self) -> dict[str, Any]:
        network, recipe = self.blueprint, self.blueprint.preprocessing
        pixels: dict[str, Any] = {
            "height": recipe.size[0],
            "width": recipe.size[1],
            "fit": recipe.fit,
            "interpolation": recipe.interpolation,
            "input": "uint8 RGB, (images, height, width, 3); the model normalises it",
        }
        if isinstance(network, TunedBlueprint):
            version, part, pixels = FORMAT_VERSION, "head", pixels | {"resize": recipe.resize}
            names: tuple[str, ...] = ("hidden_layers", "bottleneck")
        else:
            version, part, names = STUDENT_VERSION, "student", ("architecture", "options", "mean", "std")
        return {
            "format_version": version,
            "task": network.task,
            part: {name: getattr(network, name) for name in names} | {"outputs": network.classes},
            "preprocessing": pixels,
        } | {
            name: value
            for name, value in asdict(self).items()
            if name not in ("path", "blueprint", "skipped")
        }

    @property
    def rival(self) -> Rival | None:
        """What `metrics` compares the model with, unless that is the model itself."""
        return None if self.settings["method"] == "linear" else self.metrics.get("compared_with", "teacher")

    def file(self, name: str) -> Path:
        """The weights or the ONNX file, once it is seen to be the one that was measured."""
        path = self.path / name
        if not path.is_file() or sha256_of(path) != self.checksums.get(name):
            raise changed(path, {"teacher": "distill", "source": "adapt"}.get(str(self.rival), "tune"))
        return path

    def network(self) -> "Network":
        """The torch module, in evaluation mode."""
        from safetensors.torch import load_file

        from transfer_engine.networks.students import Student
        from transfer_engine.networks.tuned import TunedNetwork, new_head

        plan, weights = self.blueprint, load_file(self.file(WEIGHTS))
        network = Student(plan) if isinstance(plan, Blueprint) else TunedNetwork(plan, new_head(plan))
        network.load_state_dict(weights)
        return network

    student = network

    def head(self) -> "Head":
        """The head of a bundle that has a backbone, without loading that."""
        from safetensors.torch import load_file

        from transfer_engine.networks.tuned import new_head

        assert isinstance(self.blueprint, TunedBlueprint)
        head, weights = new_head(self.blueprint), load_file(self.file(WEIGHTS))
        head.load_state_dict({name: weights[f"head.{name}"] for name in head.state_dict()})
        return head.eval()


def is_bundle(path: str | Path) -> bool:
    return (user_path(path) / RECORD).is_file()
