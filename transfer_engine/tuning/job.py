"""One method on one set of labels: first a head on the frozen features, then whatever else it trains."""

import copy
from dataclasses import dataclass, field
from functools import cached_property, partial

from embedstore import Space, Store, View
from embedstore.backbones.tuned.record import TunedModel
from embedstore.views import WHOLE_IMAGE
from transfer_engine.examples.examples import Examples
from transfer_engine.examples.feeds import (
    feature_feeds,
    in_turn,
    pixel_feed,
    training_views,
    truth_feed,
    whole_images,
)
from transfer_engine.examples.marking import Exam, answering
from transfer_engine.networks.blueprint import Task, TunedBlueprint
from transfer_engine.networks.heads import Head, PooledHead
from transfer_engine.networks.students import StartingPoint
from transfer_engine.networks.tuned import TunedNetwork, new_head
from transfer_engine.training.frozen import Need, dense_head_schedule, fit_pooled_head, head_stage
from transfer_engine.training.loop import Trainer, seeded
from transfer_engine.training.objectives import MatchLabels
from transfer_engine.training.precision import training_dtype
from transfer_engine.training.settings import share_of
from transfer_engine.training.stages import History, Schedule, Stage
from transfer_engine.tuning.recipe import HEAD_RATE, RATES, TuneRecipe

# By the task, and whether the device is a CPU: a batch for each process, and the images shown in all.
BUDGETS: dict[tuple[Task, bool], tuple[int, int]] = {
    ("classification", True): (16, 6_000),
    ("classification", False): (64, 200_000),
    ("segmentation", True): (8, 2_000),
    ("segmentation", False): (16, 50_000),
}
EPOCHS = (3, 100)
MLP_STEPS, MLP_BATCH = 500, 64
MOST_VIEWS = 64
SMOOTHING = 0.1  # without it, the probe that is the start would leave little to learn
VALIDATED_SHARE = 1 / 60  # of the images shown; validation runs ten times


@dataclass
class Job:
    """A `trial` is a third as long. `side` is where that method's small network starts."""

    task: Task
    space: Space
    labelled: Examples
    scored: Examples | None
    recipe: TuneRecipe
    side: StartingPoint | None
    store: Store
    trainer: Trainer
    mirror: bool
    trial: bool = False
    histories: list[History] = field(default_factory=list)

    def train(self, method: str) -> TunedNetwork | Head:
        if method == "linear":
            return self.frozen_head
        if method == "mlp":
            return self._mlp()
        with seeded(self.trainer.team.device, self.recipe.seed):
            network = TunedNetwork(
                self.blueprint(method),
                copy.deepcopy(self.frozen_head),
                self.side.weights if self.side else None,
            )
        labelled, progress, schedule = self.labelled, self.store.on_progress, self.schedule(method)
        views = self._views(min(schedule.epochs, MOST_VIEWS))
        feeds = [
            pixel_feed(labelled, views, network.blueprint.preprocessing, progress),
            truth_feed(labelled, views, network.blueprint.size, progress),
        ]
        # New batch statistics would move the features from under the head, and take long to make up for.
        objective = MatchLabels(
            network,
            keep_statistics=method != "side",
            smoothing=SMOOTHING,
            head_factor=HEAD_RATE / schedule.rate,
        )
        stage = partial(
            Stage, self._title(method), objective, len(labelled), in_turn(feeds, len(views)), schedule
        )
        if self.scored is None or self.trial:
            self._run(stage())
        else:
            exam = self.exam(
                network, self.scored.sample(max(8, round(VALIDATED_SHARE * schedule.epochs * len(labelled))))
            )
            self._run(stage(partial(exam.validation, self.task)))
        return network

    def blueprint(self, method: str) -> TunedBlueprint:
        assert self.labelled.truth is not None
        model = TunedModel(self.space, self.recipe.tuning(method, self.side))
        hidden = (self.recipe.layers or 3) - 1 if method == "mlp" else 0
        return TunedBlueprint(model, self.task, len(self.labelled.truth.names), hidden)

    def schedule(self, method: str) -> Schedule:
        team = self.trainer.team
        batch, shown = (MLP_BATCH, MLP_STEPS * MLP_BATCH) if method == "mlp" else self._budget
        epochs = self.recipe.epochs or share_of(shown, len(self.labelled), *EPOCHS)
        return Schedule(
            max(1, epochs // 3) if self.trial and method != "mlp" else epochs,
            self.recipe.batch_for(batch, team.size),
            self.recipe.rate or RATES.get(method, HEAD_RATE),
        )

    def exam(self, network: TunedNetwork | Head, examples: Examples) -> Exam:
        """Against the head on the frozen features."""
        device, recipe = self.trainer.team.device, self.space.network.preprocessing
        features = feature_feeds(examples, [self.space], [WHOLE_IMAGE])
        feeds = features if isinstance(network, Head) else [whole_images(examples, recipe)]
        return Exam(
            examples,
            answering(network.logits, feeds, device, training_dtype(network, device)),
            answering(self.frozen_head.logits, features, device, training_dtype(self.frozen_head, device)),
            self.blueprint("linear").classes,
            recipe.size,
        )

    @property
    def need(self) -> Need:
        """What the head is fitted to. One that is trained step by step needs more than the whole images."""
        views = self.recipe.views or (
            share_of(400, len(self.labelled), 1, 8) if self.task == "segmentation" else 1
        )
        return Need(self.labelled, [self.space], self._views(views))

    @cached_property
    def frozen_head(self) -> Head:
        head = self._new_head("linear")
        if not isinstance(head, PooledHead):
            batch = self.recipe.batch_for(self._budget[0], self.trainer.team.size)
            self._train_head(self._title("linear"), head, dense_head_schedule(len(self.labelled), batch))
        return head

    @property
    def _budget(self) -> tuple[int, int]:
        return BUDGETS[self.task, self.trainer.team.device.type == "cpu"]

    def _views(self, count: int) -> list[View]:
        return training_views(count if self.recipe.augment else 1, self.mirror)

    def _mlp(self) -> Head:
        self._train_head(self._title("mlp"), head := self._new_head("mlp"), self.schedule("mlp"))
        return head

    def _new_head(self, method: str) -> Head:
        with seeded(self.trainer.team.device, self.recipe.seed):
            head = new_head(self.blueprint(method))
        if isinstance(head, PooledHead):
            fit_pooled_head(head, self.need)
        return head.to(self.trainer.team.device).eval()

    def _train_head(self, title: str, head: Head, schedule: Schedule) -> None:
        size = self.space.network.preprocessing.size
        self._run(head_stage(title, head, self.need, size, schedule, self.store.on_progress))

    def _run(self, stage: Stage) -> None:
        self.histories.append(self.trainer.train(stage))

    def _title(self, method: str) -> str:
        return f"{'Trying' if self.trial else 'Training'} {'the head' if method == 'linear' else method}"
