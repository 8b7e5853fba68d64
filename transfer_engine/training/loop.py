"""The training loop. A step depends on the seed and its number alone, so a resumed run is the same run."""

import math
import time
import zlib
from collections import defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from functools import lru_cache

import numpy as np
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from embedstore import EmbedstoreError, InputError, Progress
from embedstore.parallel import map_ahead, usable_cores
from embedstore.progress import OnProgress
from transfer_engine.training.checkpoints import Checkpoint, Checkpoints
from transfer_engine.training.objectives import Objective
from transfer_engine.training.precision import autocast, quickest_attention, training_dtype
from transfer_engine.training.stages import History, Schedule, Stage
from transfer_engine.training.team import Team

CHECKPOINT_SECONDS = 30.0
STEPS_PER_REPORT = 10  # reading the loss makes a GPU wait
VALIDATIONS = 10
MAX_LOADERS = 16


@dataclass(frozen=True)
class Trainer:
    team: Team
    checkpoints: Checkpoints
    seed: int
    on_progress: OnProgress

    def train(self, stage: Stage) -> History:
        """Goes on from the stage's checkpoint, if it has one. The objective is left in evaluation mode."""
        team, steps = self.team, stage.schedule.steps(stage.examples)
        learner = Learner(stage.objective, stage.schedule, team)
        history, start = History(stage.name, steps, stage.schedule.epochs), 0
        if checkpoint := team.from_leader(lambda: self.checkpoints.load(stage.name)):
            learner.restore(checkpoint)
            history, start = History(**checkpoint.record["history"]), checkpoint.record["step"]

        validate_every = STEPS_PER_REPORT * math.ceil(steps / VALIDATIONS / STEPS_PER_REPORT)
        losses, saved_at, began = [], time.monotonic(), time.monotonic() - history.seconds
        with closing(self._batches(stage, range(start, steps))) as batches:
            for step, batch in enumerate(batches, start):
                with seeded(team.device, *self._seeds(stage), team.rank, step):
                    losses.append(learner.step(batch, stage.schedule.rate_at(step, steps), step / steps))
                if (done := step + 1) % STEPS_PER_REPORT and done < steps:
                    continue
                history.add(done, {"loss": self._mean_loss(stage, losses)})
                losses.clear()
                if team.is_leader and (done % validate_every == 0 or done == steps):
                    stage.objective.eval()
                    history.add(done, stage.validate())
                history.seconds = time.monotonic() - began
                if team.is_leader and (time.monotonic() - saved_at >= CHECKPOINT_SECONDS or done == steps):
                    self.checkpoints.save(stage.name, learner.state(step=done, history=asdict(history)))
                    saved_at = time.monotonic()
                self.on_progress(Progress(stage.name, done, steps, history.latest()))
        learner.finish()
        return history

    def _seeds(self, stage: Stage) -> tuple[int, int]:
        return self.seed, zlib.crc32(stage.name.encode())

    def _batches(self, stage: Stage, steps: range) -> Generator[Sequence[np.ndarray], None, None]:
        """Epochs run on into each other, so every batch is full, however few the examples."""
        size, team = stage.schedule.batch_size, self.team

        @lru_cache(2)
        def order(epoch: int) -> np.ndarray:
            return np.random.default_rng([*self._seeds(stage), epoch]).permutation(stage.examples)

        def load(step: int) -> Sequence[np.ndarray]:
            epochs, places = np.divmod(
                np.arange(step * size + team.rank, (step + 1) * size, team.size), stage.examples
            )
            examples = [order(epoch)[places[epochs == epoch]] for epoch in np.unique(epochs).tolist()]
            return stage.batch(np.concatenate(examples), epochs)

        loaders = loader_count(team.device)
        with ThreadPoolExecutor(loaders, "load") as pool:
            yield from map_ahead(pool, load, steps, 2 * loaders)

    def _mean_loss(self, stage: Stage, losses: list[torch.Tensor]) -> float:
        if not math.isfinite(loss := self.team.mean(torch.stack(losses).mean().item())):
            raise InputError(f"{stage.name} diverged: its loss is {loss}; try a lower --rate.")
        return loss


class Learner:
    """An objective with its optimiser, in mixed precision, on each device of a team."""

    def __init__(self, objective: Objective, schedule: Schedule, team: Team) -> None:
        self._team, self._objective = team, objective.to(team.device).train()
        objective.to(memory_format=torch.channels_last)
        self._dtype, self._max_norm = training_dtype(objective, team.device), schedule.MAX_GRADIENT_NORM
        self._scaler = torch.amp.GradScaler(team.device.type, enabled=self._dtype == torch.float16)
        self._trained = [parameter for parameter in objective.parameters() if parameter.requires_grad]
        factors, kinds = objective.rate_factors(), defaultdict(list)
        for parameter in self._trained:
            kinds[factors.get(parameter, 1.0), parameter.ndim <= 1].append(parameter)
        self._optimiser = schedule.optimiser(
            [
                {
                    "params": kinds[factor, is_flat],
                    "factor": factor,
                    "weight_decay": 0.0 if is_flat else schedule.weight_decay,
                }
                for factor, is_flat in sorted(kinds)
            ]
        )
        self._forward: Callable[..., torch.Tensor] = (
            DistributedDataParallel(objective, find_unused_parameters=True) if team.size > 1 else objective
        )

    def step(self, batch: Sequence[np.ndarray], rate: float, progress: float = 0.0) -> torch.Tensor:
        device = self._team.device
        if not self._objective.training:
            self._objective.train()
        for group in self._optimiser.param_groups:
            group["lr"] = rate * group["factor"]
        self._objective.rate, self._objective.progress = rate, progress
        try:
            with autocast(device, self._dtype), quickest_attention(device, self._dtype):
                loss = self._forward(*(torch.from_numpy(array).to(device) for array in batch))
            self._scaler.scale(loss).backward()
        except torch.OutOfMemoryError:
            raise EmbedstoreError(f"A batch does not fit in {device}; give a smaller --batch-size.") from None
        self._scaler.unscale_(self._optimiser)
        nn.utils.clip_grad_norm_(self._trained, self._max_norm, foreach=True)
        self._scaler.step(self._optimiser)
        self._scaler.update()
        self._optimiser.zero_grad()
        with torch.no_grad(), autocast(device, self._dtype):
            self._objective.after_step()
        return loss.detach()

    def state(self, **record: object) -> Checkpoint:
        moments = self._optimiser.state_dict()["state"]
        return Checkpoint(
            self._objective.state_dict(), moments, record | {"scaler": self._scaler.state_dict()}
        )

    def restore(self, checkpoint: Checkpoint) -> None:
        self._objective.load_state_dict(checkpoint.weights)
        self._optimiser.load_state_dict(self._optimiser.state_dict() | {"state": checkpoint.moments})
        # The fused optimiser walks through memory, so moments must be laid out as their parameters are.
        for parameter, moments in self._optimiser.state.items():
            for name in moments.keys() - {"step"}:
                moments[name] = torch.empty_like(parameter).copy_(moments[name])
        if checkpoint.record["scaler"]:
            self._scaler.load_state_dict(checkpoint.record["scaler"])

    def finish(self) -> None:
        """Leaves all with the leader's running statistics, as a checkpoint would."""
        for buffer in self._objective.buffers() if self._team.size > 1 else ():
            torch.distributed.broadcast(buffer, 0)
        self._objective.eval()


def loader_count(device: torch.device) -> int:
    """A CPU needs its cores for the network."""
    return 1 if device.type == "cpu" else min(usable_cores(), MAX_LOADERS)


@contextmanager
def seeded(device: torch.device, *seeds: int) -> Iterator[None]:
    """Seeds torch's own generators, and gives the caller's state back afterwards."""
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(int(np.random.SeedSequence(seeds).generate_state(1)[0]))
        yield
