"""TURTLE's two steps in closed form: fit a linear classifier to the labels, then relabel by it."""

from dataclasses import dataclass
from enum import Enum, auto

import torch

from turtle_engine.encoder import Projection
from turtle_engine.solver.geometry import Features, discriminant
from turtle_engine.solver.inputs import UNKNOWN
from turtle_engine.solver.pieces import one_hot
from turtle_engine.solver.sphere import Sphere

STEPS_PER_ROUND = 4
BALANCING_STEPS = 5
KNOWN_SHARE = 0.3
# Smaller probabilities change nothing, and their products are denormal numbers, which are slow.
LOWEST_LOGIT = -30.0


class Sizes(Enum):
    """What is assumed of cluster sizes."""

    LEARNED = auto()  # a prior fitted by EM, under which a cluster with no margin melts into its neighbour
    FREE = auto()  # no prior
    EQUAL = auto()  # the limit of the paper's entropy term


@dataclass(frozen=True)
class Labelling:
    """Soft labels, and the classifier that gave them: cosines to centroids, over a temperature."""

    memberships: torch.Tensor  # (rows, clusters); a row has no say in its own
    projection: Projection
    sums: torch.Tensor  # (clusters, width) of the projected rows
    temperature: torch.Tensor
    bias: torch.Tensor

    @property
    def labels(self) -> torch.Tensor:
        return self.memberships.argmax(1)


def alternate(
    features: Features,
    memberships: torch.Tensor,
    known: torch.Tensor,
    sizes: Sizes,
    heat: float,
    steps: int = STEPS_PER_ROUND,
) -> Labelling:
    """One round: refit the metric to the labels, then alternate centroids and labels in it."""
    projection = discriminant(features, memberships)
    points = features.seen_by(projection)
    bias = torch.zeros_like(memberships[0])
    for _ in range(steps):
        votes = _with_known(memberships, known)
        sums = points.sums(votes)
        cosines = held_out_cosines(points, votes, sums)
        temperature = _temperature(cosines, memberships, points.points, heat)
        logits = cosines / temperature
        if sizes is Sizes.LEARNED:
            bias = memberships.sum(0).clamp_min(1e-3).log()
        elif sizes is Sizes.EQUAL:
            bias = _balancing_bias(logits, bias)
        memberships = _softmax(logits.add_(bias))
    return Labelling(memberships, projection, sums, temperature, bias)


def held_out_cosines(points: Sphere, votes: torch.Tensor, sums: torch.Tensor) -> torch.Tensor:
    """The cosine of each row to each centroid, computed as if the row had not voted."""
    lengths = sums.norm(dim=1)
    dots = torch.addcmul(lengths, points.gaps_to(sums), lengths, value=-1).sub_(votes)
    squared_lengths = torch.addcmul(lengths.square(), votes, votes.add(dots, alpha=2), value=-1)
    return dots.mul_(squared_lengths.clamp_min_(1e-3).rsqrt_()).clamp_(-1, 1)


def silhouette(points: Sphere, memberships: torch.Tensor) -> float:
    """How much nearer rows lie to the nearest centroid than to the next, from 0 to 1."""
    # Two clusters lie on opposite sides of their mean whatever their shape: that earns no credit.
    cosines = held_out_cosines(points, memberships, points.sums(memberships)).clamp_min_(0)
    nearest, next_nearest = (1 - cosines.topk(2).values + 1e-7).T
    return 1 - float((nearest / next_nearest).mean())


def _with_known(memberships: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
    """Rows of known class vote for it alone, and loudly enough that its cluster cannot drift away."""
    is_known = known != UNKNOWN
    if not is_known.any():
        return memberships
    given = one_hot(known[is_known], memberships.shape[1])
    loudness = (KNOWN_SHARE * memberships.sum(0) / given.sum(0).clamp_min(1)).clamp_min(1)
    return memberships.index_put((is_known,), given * loudness)


def _temperature(
    cosines: torch.Tensor, memberships: torch.Tensor, points: torch.Tensor, heat: float
) -> torch.Tensor:
    """It bounds the classifier's weights, and so sets the margin that a cluster needs to survive."""
    own = torch.dot(cosines.flatten(), memberships.flatten()) / len(cosines)
    contrast, spread = own - points[:, -1].float().mean(), 1 - own
    # Tight clusters stay apart however close they lie, compared with the rest.
    temperature = heat * contrast.minimum(4 * spread)
    # In few dimensions that would be colder than the Gaussian mixture of this spread, and overrule the prior.
    return temperature.maximum(2 * spread / points.shape[1]).clamp_min(1e-5)


def _balancing_bias(logits: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
    """Sinkhorn's iteration: moves `bias` towards giving every cluster the same mass."""
    kernel = _softmax(logits + bias)
    scale = torch.ones_like(bias)
    for _ in range(BALANCING_STEPS):
        scale = 1 / (kernel.T @ (kernel @ scale).reciprocal())
        scale = (scale / scale.mean()).clamp_min(1e-8)
    return bias + scale.log()


def _softmax(logits: torch.Tensor) -> torch.Tensor:
    """Overwrites `logits`."""
    weights = logits.sub_(logits.amax(1, keepdim=True)).clamp_min_(LOWEST_LOGIT).exp_()
    return weights.div_(weights.sum(1, keepdim=True))
