"""Scoring a model, and a rival such as its teacher, on the same images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import linear_sum_assignment

from embedstore.views import WHOLE_IMAGE
from transfer_engine.bundles.bundle import Rival
from transfer_engine.examples.examples import VOID, Examples
from transfer_engine.examples.feeds import Feed
from transfer_engine.networks.blueprint import Task
from transfer_engine.networks.deeplab import resized
from transfer_engine.training.precision import autocast

BATCH_PIXELS = 2**19

Answer = Callable[[np.ndarray], torch.Tensor]  # from the numbers of some examples to their logits


@dataclass(frozen=True)
class Confusion:
    """How often each true class (a row) got each answer (a column)."""

    counts: sparse.csr_array

    def accuracy(self) -> float:
        return float(self.counts.diagonal().sum() / max(1, self.counts.sum()))

    def recalls(self) -> np.ndarray:
        """NaN for a class that does not occur."""
        with np.errstate(invalid="ignore"):
            return self.counts.diagonal() / self.counts.sum(axis=1)

    def ious(self) -> np.ndarray:
        """NaN for a class that neither occurs nor is predicted."""
        hits = self.counts.diagonal()
        with np.errstate(invalid="ignore"):
            return hits / (self.counts.sum(axis=0) + self.counts.sum(axis=1) - hits)

    def matched(self) -> "Confusion":
        """With each cluster taken for the class that it best stands for, one to one."""
        return Confusion(self.counts[:, linear_sum_assignment(self.counts.toarray(), maximize=True)[1]])


class Answers(NamedTuple):
    """The classes that the model and its rival give, and the true ones."""

    ours: np.ndarray
    theirs: np.ndarray
    true: np.ndarray | None


@dataclass(frozen=True)
class Marks:
    """`agreement` takes the rival for the truth. `ours` and `theirs` need labels, and `answers` no masks."""

    agreement: Confusion
    ours: Confusion | None
    theirs: Confusion | None
    answers: Answers | None

    def figures(self, task: Task, rival: Rival = "teacher") -> dict[str, float]:
        figures = {}
        for prefix, confusion in (("", self.ours), (f"{rival}_", self.theirs)):
            if confusion is not None and task == "segmentation":
                figures[f"{prefix}mean_iou"] = float(np.nanmean(confusion.ious()))
            if confusion is not None:
                figures[f"{prefix}accuracy"] = confusion.accuracy()
        return figures | {"agreement": self.agreement.accuracy()}


@dataclass(frozen=True)
class Exam:
    """With `clusters`, the answers are a run's clusters rather than the classes of the truth."""

    examples: Examples
    ours: Answer
    theirs: Answer
    classes: int
    size: tuple[int, int]
    clusters: bool = False

    def mark(self) -> Marks:
        truth, kept = self.examples.truth, []
        side = max(self.classes, len(truth.names) if truth else 0)
        totals = [sparse.csr_array((side, side), dtype=np.int64)] * 3
        for answers in self.answers(np.arange(len(self.examples))):
            ours, theirs, true = answers
            pairs = [(theirs, ours)] if true is None else [(theirs, ours), (true, ours), (true, theirs)]
            for number, (expected, given) in enumerate(pairs):
                counted = expected != VOID
                ones = np.ones(counted.sum(), np.int64)
                totals[number] = totals[number] + sparse.csr_array(
                    (ones, (expected[counted], given[counted])), (side, side)
                )
            if ours.ndim == 1:
                kept.append(answers)
        agreement, of_ours, of_theirs = map(Confusion, totals)
        if self.clusters and truth is not None:
            of_ours, of_theirs = of_ours.matched(), of_theirs.matched()
        joined = _joined(kept) if kept else None
        return Marks(agreement, of_ours, of_theirs, joined) if truth else Marks(agreement, None, None, joined)

    def validation(self, task: Task) -> dict[str, float]:
        """The model's own figures, for its curves."""
        figures = self.mark().figures(task)
        return {name: value for name, value in figures.items() if not name.startswith("teacher")}

    def answers(self, numbers: np.ndarray) -> Iterator[Answers]:
        """Of a batch, or of the pixels of one mask."""
        step, truth = images_at_once(self.size), self.examples.truth
        for start in range(0, len(numbers), step):
            chosen = numbers[start : start + step]
            with torch.no_grad():
                both = self.ours(chosen), self.theirs(chosen)
            rows = self.examples.rows[chosen].tolist()
            true: Sequence[np.ndarray] = [truth.of(row, [WHOLE_IMAGE], None) for row in rows] if truth else []
            if both[0].ndim == 2:
                yield Answers(_best(both[0]), _best(both[1]), np.concatenate(true) if true else None)
                continue
            for number in range(len(chosen)):
                size = true[number].shape[1:] if true else self.size
                ours, theirs = (_best(resized(maps[number, None], size)) for maps in both)
                yield Answers(ours, theirs, true[number] if true else None)


def images_at_once(size: tuple[int, int]) -> int:
    return max(1, BATCH_PIXELS // (size[0] * size[1]))


def answering(
    logits: Callable[..., torch.Tensor],
    feeds: Sequence[Feed],
    device: torch.device,
    dtype: torch.dtype = torch.float32,
) -> Answer:
    """`feeds` give the whole images, or their features, as their first view."""

    def answer(chosen: np.ndarray) -> torch.Tensor:
        inputs = [torch.from_numpy(feed(chosen, np.zeros_like(chosen))).to(device) for feed in feeds]
        with autocast(device, dtype):
            return logits(*inputs).float()

    return answer


def _joined(batches: Sequence[Answers]) -> Answers:
    ours, theirs, true = zip(*batches, strict=True)
    return Answers(
        np.concatenate(ours), np.concatenate(theirs), None if true[0] is None else np.concatenate(true)
    )


def _best(logits: torch.Tensor) -> np.ndarray:
    return logits.max(1).indices.cpu().numpy()
