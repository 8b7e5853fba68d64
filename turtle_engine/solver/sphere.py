"""Points on the unit sphere, held in the precision in which the search multiplies them."""

import torch
import torch.nn.functional as F


class Sphere:
    """Rounding moves each point a little, which harms no cluster.

    Rounding a cosine would: bfloat16 has no number between 0.996 and 1. So products give 1 - cosine,
    as half the squared distance between the moved points, which is summed in float32 and rounded last.
    """

    def __init__(self, points: torch.Tensor, dtype: torch.dtype) -> None:
        self._columns = points.new_ones(len(points), points.shape[1] + 3, dtype=dtype)
        self.points = self._columns[:, :-3].copy_(points)
        squares = self.points.float().norm(dim=1).square()
        self._columns[:, -1] = (squares - squares.sign()) / 2  # a zero vector keeps its cosines of zero

    def __len__(self) -> int:
        return len(self.points)

    def opposite(self) -> torch.Tensor:
        """What `gaps` takes for these points."""
        return torch.hstack([-self.points, self._columns[:, [-3, -1, -2]]]).T

    def gaps(self, opposite: torch.Tensor, rows: slice = slice(None)) -> torch.Tensor:
        """(rows, other points) of 1 - cosine, in the points' own precision."""
        return self._columns[rows] @ opposite

    def gaps_to(self, directions: torch.Tensor) -> torch.Tensor:
        """(rows, directions) of 1 - cosine, in float32."""
        return self.gaps(Sphere(F.normalize(directions), self.points.dtype).opposite()).float()

    def sums(self, votes: torch.Tensor) -> torch.Tensor:
        """For each column of `votes`, the sum of the points that it weights."""
        return (votes.T.to(self.points.dtype) @ self._columns)[:, :-3].float()
