"""Scoring a student and its teacher on the same images."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from scipy.optimize import linear_sum_assignment

from embedstore.views import WHOLE_IMAGE
from transfer_engine.examples.examples import VOID, Examples
from transfer_engine.networks.blueprint import Task
from transfer_engine.networks.deeplab import resized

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


@dataclass(frozen=True)
class Marks:
    """`agreement` takes the teacher for the truth. The others are None without labels."""

    agreement: Confusion
    student: Confusion | None
    teacher: Confusion | None

    def figures(self, task: Task) -> dict[str, float]:
        figures = {}
        for prefix, confusion in (("", self.student), ("teacher_", self.teacher)):
            if confusion is not None and task == "segmentation":
                figures[f"{prefix}mean_iou"] = float(np.nanmean(confusion.ious()))
            if confusion is not None:
                figures[f"{prefix}accuracy"] = confusion.accuracy()
        return figures | {"agreement": self.agreement.accuracy()}


@dataclass(frozen=True)
class Exam:
    """With `clusters`, the answers are a run's clusters rather than the classes of the truth."""

    examples: Examples
    student: Answer
    teacher: Answer
    classes: int
    size: tuple[int, int]
    clusters: bool = False

    def mark(self) -> Marks:
        truth = self.examples.truth
        side = max(self.classes, len(truth.names) if truth else 0)
        totals = [sparse.csr_array((side, side), dtype=np.int64)] * 3
        for student, teacher, true in self.answers(np.arange(len(self.examples))):
            pairs = (
                [(teacher, student)]
                if true is None
                else [(teacher, student), (true, student), (true, teacher)]
            )
            for number, (expected, given) in enumerate(pairs):
                counted = expected != VOID
                ones = np.ones(counted.sum(), np.int64)
                totals[number] = totals[number] + sparse.csr_array(
                    (ones, (expected[counted], given[counted])), (side, side)
                )
        agreement, *scored = map(Confusion, totals)
        if truth is None:
            return Marks(agreement, None, None)
        return Marks(
            agreement, *(confusion.matched() if self.clusters else confusion for confusion in scored)
        )

    def answers(self, numbers: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray | None]]:
        """The student's, the teacher's and the true classes: of a batch, or of the pixels of one mask."""
        step, truth = max(1, BATCH_PIXELS // (self.size[0] * self.size[1])), self.examples.truth
        for start in range(0, len(numbers), step):
            chosen = numbers[start : start + step]
            with torch.no_grad():
                student, teacher = self.student(chosen), self.teacher(chosen)
            rows = self.examples.rows[chosen].tolist()
            true: Sequence[np.ndarray] = [truth.of(row, [WHOLE_IMAGE], None) for row in rows] if truth else []
            if student.ndim == 2:
                yield _best(student), _best(teacher), np.concatenate(true) if true else None
                continue
            for number in range(len(chosen)):
                size = true[number].shape[1:] if true else self.size
                ours, theirs = (_best(resized(maps[number, None], size)) for maps in (student, teacher))
                yield ours, theirs, true[number] if true else None


def _best(logits: torch.Tensor) -> np.ndarray:
    return logits.max(1).indices.cpu().numpy()
