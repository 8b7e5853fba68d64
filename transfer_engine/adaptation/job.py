"""One adaptation: the model that it trains, its stage, and what it leaves."""

import copy
import math
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from embedstore.backbones.tuned.record import BODY, TunedModel, Tuning
from embedstore.views import WHOLE_IMAGE
from transfer_engine.adaptation.inputs import Inputs
from transfer_engine.adaptation.recipe import AdaptRecipe
from transfer_engine.adaptation.stages import proxymix_stage, semi_supervised_stage
from transfer_engine.bundles.bundle import ONNX, WEIGHTS, Bundle
from transfer_engine.bundles.writing import Outcome, trained_parameters
from transfer_engine.examples.examples import Examples
from transfer_engine.examples.feeds import feature_feeds, training_views, whole_images
from transfer_engine.examples.gathering import Gathering, described
from transfer_engine.examples.marking import Exam, answering
from transfer_engine.networks.blueprint import Blueprint, TunedBlueprint
from transfer_engine.networks.heads import PooledHead
from transfer_engine.networks.network import Network
from transfer_engine.networks.tuned import TunedNetwork
from transfer_engine.training.checkpoints import Checkpoints
from transfer_engine.training.frozen import Need
from transfer_engine.training.loop import Trainer
from transfer_engine.training.precision import training_dtype
from transfer_engine.training.stages import History
from transfer_engine.training.team import Team

VALIDATION_IMAGES = 256

Model = Network | PooledHead


class Job:
    """It runs on features if `data` has embedded any, and else on pixels."""

    def __init__(
        self, source: Bundle, recipe: AdaptRecipe, inputs: Inputs, data: Gathering, out: Path, team: Team
    ) -> None:
        self._source, self._recipe, self._inputs, self._data = source, recipe, inputs, data
        self._blueprint, self._model = _model_to_adapt(source, recipe, bool(data.spaces))
        self._before = copy.deepcopy(self._model.to(team.device))
        self._schedule = recipe.schedule(
            len(inputs.unlabelled),
            None if data.spaces else math.prod(self._blueprint.size),
            bool(source.settings["pretrained"]),
            team.device.type == "cpu",
            team.size,
        )
        self.trainer = Trainer(team, Checkpoints.of(out, self._record()), recipe.seed, data.store.on_progress)

    def train(self) -> tuple[Model, History]:
        """The model to keep, which may be an average of the one that was trained."""
        inputs, recipe, model, trainer = self._inputs, self._recipe, self._model, self.trainer
        mirror = self._data.mirror
        if inputs.labelled is None:
            need = Need(inputs.unlabelled, self._data.spaces, training_views(recipe.views or 1, mirror))
            need.fill(self._data.store, trainer.team)
            proxies = recipe.proxies_for(len(inputs.unlabelled), self._blueprint.classes)
            stage = proxymix_stage(model, need, proxies, mirror, self._schedule, trainer)
        else:
            assert isinstance(model, Network)
            stage, model = semi_supervised_stage(
                model, inputs.labelled, inputs.unlabelled, recipe, mirror, self._schedule, trainer
            )
        exam = self._exam(model, inputs.scored.sample(VALIDATION_IMAGES))
        return model, trainer.train(replace(stage, validate=partial(exam.validation, "classification")))

    def outcome(self, adapted: Model, history: History) -> Outcome:
        source, inputs, data = self._source, self._inputs, self._data
        figures: dict[str, Any] = {"trained_parameters": trained_parameters(self._model)}
        if inputs.tests.keys() - {"unlabelled"}:
            figures["distributions"] = {
                role: self._exam(adapted, test).mark().figures("classification", "source")
                | {"images": len(test)}
                for role, test in inputs.tests.items()
            }
        return Outcome(
            blueprint=self._blueprint,
            network=adapted,
            body=_body_of(source) if data.spaces else {},
            classes=source.classes,
            name_sources=source.name_sources,
            mask_values=None,
            exam=self._exam(adapted, inputs.scored),
            rival="source",
            scored_on=inputs.scored_on,
            spaces=data.spaces,
            record=self._record(),
            figures=figures,
            histories=[history],
            notes=data.notes,
            skipped=data.skipped,
            onnx=ONNX in source.checksums,
        )

    def _record(self) -> dict[str, Any]:
        inputs, source = self._inputs, self._source
        chosen = {name: value for name, value in asdict(self._recipe).items() if value is not None}
        return {
            "data": described(unlabelled=inputs.unlabelled, labelled=inputs.labelled, scored=inputs.scored)
            | {"source": {"content": source.checksums[WEIGHTS]}},
            "settings": chosen
            | {
                "on": "features" if self._data.spaces else "pixels",
                "pretrained": source.settings["pretrained"],
                "plan": asdict(self._schedule),
                **self._data.settings,
            },
        }

    def _exam(self, adapted: Model, examples: Examples) -> Exam:
        plan, device = self._blueprint, self.trainer.team.device
        feeds = feature_feeds(examples, self._data.spaces, [WHOLE_IMAGE]) or [
            whole_images(examples, plan.preprocessing)
        ]
        ours, theirs = (
            answering(m.logits, feeds, device, training_dtype(m, device)) for m in (adapted, self._before)
        )
        return Exam(examples, ours, theirs, plan.classes, plan.size)


def _model_to_adapt(
    source: Bundle, recipe: AdaptRecipe, on_features: bool
) -> tuple[Blueprint | TunedBlueprint, Model]:
    """On pixels, what tuning trained goes on training, and a backbone that it left frozen trains whole."""
    plan = source.blueprint
    if isinstance(plan, Blueprint):
        return plan, source.network()
    head = source.head()
    assert isinstance(head, PooledHead)
    if recipe.method == "proxymix":
        plan = replace(plan, bottleneck=True)
        head.add_bottleneck()
    if on_features:
        return plan, head
    if plan.model.tuning.method == "frozen":
        plan = replace(plan, model=TunedModel(plan.model.base, Tuning("full")))
    network = TunedNetwork(plan, head)
    network.load_state_dict(network.state_dict() | _body_of(source))
    return plan, network


def _body_of(source: Bundle) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in load_file(source.file(WEIGHTS)).items() if name.startswith(BODY)}
