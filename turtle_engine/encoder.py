"""The task encoder: what a fit leaves behind, and all that is needed to label new rows."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F

from embedstore.arrays import Rows
from embedstore.devices import resolve_device
from embedstore.errors import InputError
from embedstore.progress import OnProgress, Progress, ignore_progress
from turtle_engine.solver.inputs import as_spaces, read_blocks

Head = tuple[torch.Tensor, torch.Tensor]  # weight (clusters, width) and bias (clusters,)

# The margin, in nats, at which the confidence is one half.
HALF_SURE_MARGIN = 3.0


@dataclass(frozen=True)
class Projection:
    """An affine map, then scaling onto the unit sphere.

    `height` is appended as one more coordinate before the scaling. At zero only a row's direction
    survives; well above the rows' lengths, angles on the sphere stand for Euclidean distances.
    """

    centre: torch.Tensor  # (width,)
    basis: torch.Tensor  # (width, outputs)
    height: torch.Tensor  # (1,)

    def __call__(self, rows: torch.Tensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """In float32. `dtype` is that of the product."""
        lifted = rows.new_empty(len(rows), self.basis.shape[1] + 1)
        lifted[:, :-1], lifted[:, -1] = (rows - self.centre).to(dtype) @ self.basis.to(dtype), self.height
        return F.normalize(lifted, out=lifted)


def side_by_side(projections: Sequence[Projection], spaces: Sequence[torch.Tensor]) -> torch.Tensor:
    """Each space on its own sphere, so that none outweighs the others, and all joined."""
    return torch.cat([project(rows) for project, rows in zip(projections, spaces, strict=True)], dim=1)


@dataclass(frozen=True)
class TaskEncoder:
    """Linear heads whose softmax outputs are averaged.

    The published recipe has one head on each raw space and no projections. The default solver has
    one projection for each space, a last one that mixes them, and a single head on its output.
    """

    heads: Sequence[Head]
    projections: Sequence[Projection] = ()
    numbers: torch.Tensor | None = None  # the cluster of each output of the heads, if not its position

    @property
    def n_clusters(self) -> int:
        return len(self.heads[0][1])

    @property
    def widths(self) -> tuple[int, ...]:
        """The number of features that each space must have."""
        if self.projections:
            return tuple(len(projection.centre) for projection in self.projections[:-1])
        return tuple(weight.shape[1] for weight, _ in self.heads)

    def label(
        self,
        spaces: Rows | Sequence[Rows],
        device: str | torch.device | None = None,
        on_progress: OnProgress = ignore_progress,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each row's cluster and confidence.

        Confidence is the margin over the runner-up, squeezed into 0..1 too slowly ever to reach 1.
        It ranks rows; it is not the probability of being right.
        """
        checked = as_spaces(spaces)
        # Filled in place: small results, kept between large blocks, would stop the heap from being reused.
        outputs = torch.empty(len(checked[0]), dtype=torch.int64)
        confidence, done = torch.empty(len(outputs), dtype=torch.float32), 0
        for scores in self._score_blocks(checked, device, on_progress):
            best, output = scores.max(1)
            margin = best - scores.scatter_(1, output[:, None], -torch.inf).amax(1)
            rows, done = slice(done, done + len(scores)), done + len(scores)
            outputs[rows], confidence[rows] = output.cpu(), (margin / (margin + HALF_SURE_MARGIN)).cpu()
        return self._numbers[outputs].numpy(), confidence.numpy()

    def predict_proba(
        self, spaces: Rows | Sequence[Rows], device: str | torch.device | None = None
    ) -> np.ndarray:
        """(rows, clusters) probabilities."""
        blocks = self._score_blocks(spaces, device, ignore_progress)
        return torch.cat([scores.softmax(1).cpu() for scores in blocks])[:, self._numbers.argsort()].numpy()

    def logits(self, spaces: Sequence[torch.Tensor]) -> torch.Tensor:
        """(rows, clusters), for a block of rows on this encoder's device."""
        return self._scores(spaces)[:, self._numbers.argsort()]

    def embed(self, spaces: Sequence[torch.Tensor]) -> torch.Tensor:
        """What the projections make of a block of rows."""
        *per_space, mix = self.projections
        return mix(side_by_side(per_space, spaces))

    def to_tensors(self) -> dict[str, np.ndarray]:
        """Named, contiguous arrays, as safetensors wants them."""
        named = {"numbers": self._numbers}
        for number, (weight, bias) in enumerate(self.heads):
            named |= {f"heads.{number}.weight": weight, f"heads.{number}.bias": bias}
        for number, projection in enumerate(self.projections):
            named |= {f"projections.{number}.{name}": part for name, part in vars(projection).items()}
        return {name: np.array(tensor.cpu().numpy(), order="C") for name, tensor in named.items()}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, np.ndarray], device: torch.device | None = None) -> Self:
        """The inverse of `to_tensors`."""

        def group(prefix: str, *parts: str) -> list[Any]:
            count = len({name.split(".")[1] for name in tensors if name.startswith(f"{prefix}.")})
            return [
                tuple(torch.tensor(tensors[f"{prefix}.{number}.{part}"], device=device) for part in parts)
                for number in range(count)
            ]

        try:
            heads = group("heads", "weight", "bias")
            projections = [Projection(*parts) for parts in group("projections", "centre", "basis", "height")]
        except KeyError:
            heads = []
        if not heads or "numbers" not in tensors:
            raise InputError("These tensors are not a whole task encoder; use the file that a run saved.")
        return cls(heads, projections, torch.tensor(tensors["numbers"]))

    def renumbered(self, numbers: np.ndarray) -> Self:
        """Cluster i becomes `numbers[i]`. The heads stay put: moving their rows alters rounding."""
        return replace(self, numbers=torch.from_numpy(numbers)[self._numbers])

    def to(self, device: torch.device) -> Self:
        """A copy on that device, laid out in memory as a reloaded one is, so that both round alike."""
        return self.from_tensors(self.to_tensors(), device)

    @property
    def _numbers(self) -> torch.Tensor:
        return torch.arange(self.n_clusters) if self.numbers is None else self.numbers

    def _scores(self, spaces: Sequence[torch.Tensor]) -> torch.Tensor:
        """(rows, outputs) log-probabilities, up to a constant for each row."""
        if self.projections:
            return F.linear(self.embed(spaces), *self.heads[0])
        votes = [F.linear(rows, *head).log_softmax(1) for rows, head in zip(spaces, self.heads, strict=True)]
        return torch.stack(votes).logsumexp(0)

    def _score_blocks(
        self, spaces: Rows | Sequence[Rows], device: str | torch.device | None, on_progress: OnProgress
    ) -> Iterator[torch.Tensor]:
        checked = as_spaces(spaces)
        widths = tuple(space.shape[1] for space in checked)
        if widths != self.widths:
            raise InputError(
                f"X has {' + '.join(map(str, widths))} features, but Turtle is expecting "
                f"{' + '.join(map(str, self.widths))} features as input; pass the fitted spaces, in order."
            )
        target = resolve_device(device)
        encoder, done = self.to(target), 0
        for block in read_blocks(checked, target):
            yield encoder._scores(block)
            done += len(block[0])
            on_progress(Progress("Labelling", done, len(checked[0])))
