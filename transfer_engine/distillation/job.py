"""The three stages of one distillation."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from embedstore import Space, Store, View
from embedstore.backbones.names import patch_space
from embedstore.io.files import sha256_of
from embedstore.views import WHOLE_IMAGE
from transfer_engine.distillation.forecast import (
    Forecast,
    decoding_seconds,
    embedding_cost,
    step_seconds,
)
from transfer_engine.distillation.inputs import Inputs
from transfer_engine.distillation.objectives import MatchFeatures, MatchPredictions
from transfer_engine.distillation.recipe import Plan, Recipe
from transfer_engine.distillation.teachers import Teacher, dense_teacher, probe_teacher, run_teacher
from transfer_engine.examples.examples import Examples
from transfer_engine.examples.feeds import (
    feature_feeds,
    in_turn,
    pixel_feed,
    training_views,
    truth_feed,
    whole_images,
)
from transfer_engine.examples.gathering import described
from transfer_engine.examples.marking import Exam, answering
from transfer_engine.networks.heads import DenseHead
from transfer_engine.networks.students import StartingPoint, Student
from transfer_engine.pretraining.hybrid import Hybrid
from transfer_engine.training.checkpoints import Checkpoints
from transfer_engine.training.frozen import Need, head_stage
from transfer_engine.training.loop import Trainer, seeded
from transfer_engine.training.objectives import MatchLabels
from transfer_engine.training.stages import History, Schedule, Stage
from transfer_engine.training.team import Team
from turtle_engine.runs.run import MODEL

VALIDATION_IMAGES = {"classification": 1000, "segmentation": 32}


@dataclass
class Job:
    inputs: Inputs
    recipe: Recipe
    plan: Plan
    start: StartingPoint
    out: Path
    store: Store
    team: Team
    histories: list[History] = field(default_factory=list)

    @property
    def student_steps(self) -> int:
        stages = (self.plan.transfer, self.inputs.transfer), (self.plan.labels, self.inputs.labelled)
        return sum(schedule.steps(len(examples)) for schedule, examples in stages if schedule and examples)

    def forecast(self) -> Forecast:
        inputs, plan, steps, seconds = self.inputs, self.plan, self.student_steps, 0.0
        is_dense = inputs.task == "segmentation"

        def blank(schedule: Schedule, shape: Sequence[int], dtype: type) -> np.ndarray:
            return np.zeros((schedule.batch_size // self.team.size, *shape), dtype)

        if plan.head is not None and inputs.labelled is not None:
            batch = [
                blank(plan.head, plan.size, np.int16),
                *(blank(plan.head, s.shape, np.float16) for s in self.head_spaces),
            ]
            seconds += plan.head.steps(len(inputs.labelled)) * step_seconds(
                self._dense_head, batch, plan.head, self.team
            )
        schedule = plan.transfer or plan.labels
        assert schedule is not None
        batch = [
            blank(schedule, (*plan.size, 3), np.uint8),
            blank(schedule, plan.size if is_dense else (), np.int16),
        ]
        if self.recipe.target == "itself":
            seconds += steps * step_seconds(Hybrid(self.student), batch[:1], schedule, self.team)
        else:
            seconds += steps * step_seconds(MatchLabels(self.student), batch, schedule, self.team)
        vectors, size, embedding = embedding_cost(self._needs(), self.store)
        if inputs.transfer is not None:
            showings = len(inputs.transfer) * schedule.epochs // self.team.size
            seconds += decoding_seconds(
                inputs.transfer, plan.views, showings, self.student.blueprint.preprocessing, self.team
            )
        return Forecast(
            student=self.start.architecture,
            size=plan.size,
            views=plan.views,
            steps=steps,
            vectors=vectors,
            bytes=size,
            embedding_seconds=embedding / self.team.size,
            training_seconds=seconds,
            notes=inputs.notes,
        )

    def embed(self) -> None:
        """The only use of a backbone."""
        for need in self._needs():
            need.fill(self.store, self.team)

    def train(self) -> None:
        if self.plan.head is not None:
            need, size, progress = self._head_need, self.plan.size, self.store.on_progress
            self._train(
                head_stage("Fitting the teacher", self._dense_head, need, size, self.plan.head, progress)
            )
        if self.plan.transfer is not None:
            self._train(self.transfer_stage(self.plan.transfer))
        if self.plan.labels is not None:
            self._train(self._label_stage(self.plan.labels))

    @cached_property
    def student(self) -> Student:
        is_dense = self.inputs.task == "segmentation" or self.recipe.target == "patch"
        with seeded(self.team.device, self.recipe.seed):
            student = self.start.student(
                self.inputs.task, len(self.inputs.names), self.plan.size, "squash" if is_dense else "cover"
            )
        if is_dense or self.recipe.target == "itself":
            student.map_shape()  # if it has none, that is said before anything is embedded
        return student

    @cached_property
    def teacher(self) -> Teacher:
        if self.inputs.run is not None:
            return run_teacher(self.inputs.run, self.team.device)
        if self.plan.head is not None:
            return dense_teacher(self._dense_head, self.head_spaces, self.team.device)
        return probe_teacher(self._head_need, len(self.inputs.names), self.team.device)

    @cached_property
    def head_spaces(self) -> list[Space]:
        return self._patches(self.inputs.spaces) if self.inputs.task == "segmentation" else self.inputs.spaces

    @cached_property
    def trainer(self) -> Trainer:
        spaces = [space.id for space in self.inputs.spaces]
        checkpoints = Checkpoints.of(self.out, self.record(), spaces=spaces, options=self.start.options)
        return Trainer(self.team, checkpoints, self.recipe.seed, self.store.on_progress)

    def record(self) -> dict[str, Any]:
        """With the teacher's spaces, all that decides the weights."""
        inputs, run = self.inputs, self.inputs.run
        return {
            "data": described(labelled=inputs.labelled, transfer=inputs.transfer, scored=inputs.scored)
            | ({"run": {"content": sha256_of(run.path / MODEL)}} if run else {}),
            "settings": {
                "method": self.recipe.method,
                "student": self.start.architecture,
                "pretrained": self.start.identity,
                "seed": self.recipe.seed,
                "plan": asdict(self.plan),
                **inputs.settings,
            },
        }

    def exam(self, examples: Examples) -> Exam:
        pixels = [whole_images(examples, self.student.blueprint.preprocessing)]
        features = feature_feeds(examples, self.teacher.spaces, [WHOLE_IMAGE])
        return Exam(
            examples,
            answering(self.student.logits, pixels, self.team.device),
            answering(self.teacher.logits, features, self.team.device),
            len(self.inputs.names),
            self.plan.size,
            clusters=self.inputs.run is not None,
        )

    def transfer_stage(self, schedule: Schedule) -> Stage:
        transfer, target, views = self.inputs.transfer, self.recipe.target, self._views(self.plan.views)
        assert transfer is not None and target is not None
        feeds = [
            pixel_feed(transfer, views, self.student.blueprint.preprocessing, self.store.on_progress),
            *feature_feeds(transfer, self._target_spaces, views),
        ]
        stage = partial(
            Stage, "Distilling", examples=len(transfer), batch=in_turn(feeds, len(views)), schedule=schedule
        )
        if target == "predictions":
            return stage(
                MatchPredictions(self.student, self.teacher.logits, self.plan.temperature),
                validate=self._validate,
            )
        with seeded(self.team.device, self.recipe.seed):
            if target == "itself":
                return stage(Hybrid(self.student))
            return stage(MatchFeatures(self.student, self._target_spaces, target))

    def _label_stage(self, schedule: Schedule) -> Stage:
        labelled, views, progress = (
            self.inputs.labelled,
            self._views(self.plan.label_views),
            self.store.on_progress,
        )
        assert labelled is not None
        feeds = [
            pixel_feed(labelled, views, self.student.blueprint.preprocessing, progress),
            truth_feed(labelled, views, self.plan.size, progress),
        ]
        objective = MatchLabels(self.student, keep_statistics=self.recipe.target == "predictions")
        return Stage(
            "Training on the labels",
            objective,
            len(labelled),
            in_turn(feeds, len(views)),
            schedule,
            self._validate,
        )

    def _train(self, stage: Stage) -> None:
        self.histories.append(self.trainer.train(stage))

    def _validate(self) -> dict[str, float]:
        """For the user's eyes only: it chooses nothing."""
        return {} if self._validation is None else self._validation.validation(self.inputs.task)

    @cached_property
    def _validation(self) -> Exam | None:
        scored = self.inputs.scored
        return None if scored is None else self.exam(scored.sample(VALIDATION_IMAGES[self.inputs.task]))

    @cached_property
    def _target_spaces(self) -> list[Space]:
        if self.recipe.target == "itself":
            return []
        if self.recipe.target == "patch":
            return self._patches(self.inputs.spaces[-1:])
        return self.head_spaces if self.recipe.target == "predictions" else self.inputs.spaces

    @property
    def _head_need(self) -> Need:
        assert self.inputs.labelled is not None
        return Need(self.inputs.labelled, self.head_spaces, self._views(self.plan.head_views))

    def _needs(self) -> list[Need]:
        inputs, needs = self.inputs, []
        if inputs.labelled is not None:
            needs.append(self._head_need)
        if inputs.scored is not None:
            needs.append(Need(inputs.scored, self.head_spaces, [WHOLE_IMAGE]))
        if inputs.transfer is not None:
            needs.append(Need(inputs.transfer, self._target_spaces, self._views(self.plan.views)))
        return needs

    def _views(self, count: int) -> list[View]:
        return training_views(count, self.inputs.mirror)

    def _patches(self, spaces: Sequence[Space]) -> list[Space]:
        return [patch_space(space, self.plan.size, self.store.layout) for space in spaces]

    @cached_property
    def _dense_head(self) -> DenseHead:
        with seeded(self.team.device, self.recipe.seed):
            return DenseHead(self.head_spaces, len(self.inputs.names))
