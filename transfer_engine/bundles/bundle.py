"""A bundle's folder, and its record."""

from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from embedstore.io.files import sha256_of, user_path
from embedstore.io.records import changed, read_folder_record
from embedstore.sources.rows import Failure
from transfer_engine.networks.blueprint import Blueprint

if TYPE_CHECKING:
    from transfer_engine.networks.students import Student

FORMAT_VERSION = 1
OUTPUT_KIND = "bundle"

RECORD = "bundle.json"
WEIGHTS = "model.safetensors"
ONNX = "model.onnx"
REPORT = "report.html"


@dataclass(frozen=True)
class Bundle:
    """The content of bundle.json; docs/distillation.md describes each field.

    `skipped`, the files that could not be read, is set by the call that trained the model.
    """

    path: Path
    blueprint: Blueprint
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
        network, pixels = record.pop("student"), record.pop("preprocessing")
        blueprint = Blueprint(
            network["architecture"],
            record.pop("task"),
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
        record, network = asdict(self), self.blueprint
        return {
            "format_version": FORMAT_VERSION,
            "task": network.task,
            "student": {
                "architecture": network.architecture,
                "options": network.options,
                "outputs": network.classes,
                "mean": network.mean,
                "std": network.std,
            },
            "preprocessing": {
                "height": network.size[0],
                "width": network.size[1],
                "fit": network.fit,
                "interpolation": "bicubic",
                "input": "uint8 RGB, (images, height, width, 3); the model normalises it",
            },
        } | {name: value for name, value in record.items() if name not in ("path", "blueprint", "skipped")}

    def file(self, name: str) -> Path:
        """The weights or the ONNX file, once it is seen to be the one that was measured."""
        path = self.path / name
        if not path.is_file() or sha256_of(path) != self.checksums.get(name):
            raise changed(path, "distill")
        return path

    def student(self) -> "Student":
        """The torch module, in evaluation mode."""
        from safetensors.torch import load_file

        from transfer_engine.networks.students import Student

        student = Student(self.blueprint)
        student.load_state_dict(load_file(self.file(WEIGHTS)))
        return student


def is_bundle(path: str | Path) -> bool:
    return (user_path(path) / RECORD).is_file()
