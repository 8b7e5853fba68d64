"""TURTLE as published (Gadetsky, Jiang and Brbić 2024, arXiv 2406.07236), with its grid search."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F

from embedstore.arrays import Rows
from embedstore.progress import OnProgress, Progress, ignore_progress
from turtle_engine.encoder import Head

GRID_RATES = (1e-2, 5e-3, 1e-3, 5e-4, 1e-4)
FOLDS = 10
SCORED_ROWS = 50_000


@dataclass(frozen=True)
class PaperRecipe:
    """The authors' defaults. The learning rates presuppose raw, unnormalised features."""

    steps: int = 6000
    inner_steps: int = 10
    batch_size: int = 10_000
    entropy_weight: float = 10.0
    inner_rate: float = 1e-3
    outer_rate: float = 1e-3
    warm_start: bool = False


def fit_paper(
    spaces: Sequence[Rows],
    n_clusters: int,
    recipe: PaperRecipe,
    *,
    seed: int,
    device: torch.device,
    on_progress: OnProgress = ignore_progress,
) -> list[Head]:
    """One run of the recipe. Returns the task encoder's last iterate, one head per space."""
    heads: list[Head] = []
    for step, heads in enumerate(paper_steps(spaces, n_clusters, recipe, seed=seed, device=device), 1):  # noqa: B007
        on_progress(Progress("Fitting TURTLE", step, recipe.steps))
    return heads


def search_paper(
    spaces: Sequence[Rows],
    n_clusters: int,
    recipe: PaperRecipe,
    *,
    seed: int,
    device: torch.device,
    on_progress: OnProgress = ignore_progress,
) -> list[Head]:
    """The best of 50 runs over both learning rates and warm or cold starts, chosen without labels."""
    grid = list(itertools.product(GRID_RATES, GRID_RATES, (False, True)))
    scored_rows = np.sort(np.random.default_rng(seed).permutation(len(spaces[0]))[:SCORED_ROWS])
    sample = _gather(spaces, scored_rows, device)
    runs = []
    for done, (inner_rate, outer_rate, warm_start) in enumerate(grid, 1):
        variant = replace(recipe, inner_rate=inner_rate, outer_rate=outer_rate, warm_start=warm_start)
        heads = fit_paper(spaces, n_clusters, variant, seed=seed, device=device)
        labels = _probabilities(sample, heads).mean(0).argmax(1).cpu().numpy()
        runs.append((selection_rank([rows.cpu().numpy() for rows in sample], labels), heads))
        on_progress(Progress("Searching the paper's grid", done, len(grid)))
    return max(runs, key=lambda run: run[0])[1]


def selection_rank(spaces: Sequence[np.ndarray], labels: np.ndarray) -> tuple[int, float]:
    """Clusters in use, then cross-validated accuracy, which alone would favour a collapsed run."""
    from sklearn.model_selection import KFold

    from turtle_engine.baselines import linear_probe

    folds = KFold(min(FOLDS, len(labels)), shuffle=True, random_state=0)
    accuracies = [
        np.mean(linear_probe([space[train]], labels[train], [space[test]]) == labels[test])
        for space in spaces
        for train, test in folds.split(labels)
    ]
    return len(np.unique(labels)), float(np.mean(accuracies))


def paper_steps(
    spaces: Sequence[Rows], n_clusters: int, recipe: PaperRecipe, *, seed: int, device: torch.device
) -> Iterator[list[Head]]:
    """Yields the task encoder after each outer step."""
    generator = torch.Generator().manual_seed(seed)

    def draw_heads() -> list[Head]:
        return [_random_head(n_clusters, space.shape[1], generator, device) for space in spaces]

    # Weight normalisation: the length of each row is a parameter of its own.
    directions = draw_heads()
    lengths = [weight.detach().norm(dim=1, keepdim=True).requires_grad_() for weight, _ in directions]
    outer = torch.optim.Adam([*itertools.chain(*directions), *lengths], lr=recipe.outer_rate)

    def encoder() -> list[Head]:
        return [
            (length * F.normalize(v), bias) for length, (v, bias) in zip(lengths, directions, strict=True)
        ]

    batches = _batches(spaces, recipe.batch_size, seed, device)
    for step, batch in enumerate(itertools.islice(batches, recipe.steps)):
        if step == 0 or not recipe.warm_start:
            learners = draw_heads()
            inner = torch.optim.Adam(itertools.chain(*learners), lr=recipe.inner_rate)

        per_space = _probabilities(batch, encoder())
        targets = per_space.detach().mean(0)
        for _ in range(recipe.inner_steps):
            _descend(inner, _cross_entropy(targets, _logits(batch, learners)))

        with torch.no_grad():
            learner_logits = _logits(batch, learners)
        _descend(outer, outer_loss(per_space, learner_logits, recipe.entropy_weight))
        yield [(weight.detach(), bias.detach().clone()) for weight, bias in encoder()]


def outer_loss(per_space: torch.Tensor, learner_logits: torch.Tensor, entropy_weight: float) -> torch.Tensor:
    """The learners' misfit, less a bonus for even sizes. Both tensors are (spaces, rows, clusters)."""
    shares = per_space.mean(1).clamp_min(torch.finfo(per_space.dtype).tiny)
    return (
        _cross_entropy(per_space.mean(0), learner_logits) - entropy_weight * torch.special.entr(shares).sum()
    )


def _cross_entropy(targets: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
    """The mean over rows, summed over spaces."""
    return -(targets * logits.log_softmax(-1)).sum() / len(targets)


def _logits(batch: Sequence[torch.Tensor], heads: Sequence[Head]) -> torch.Tensor:
    return torch.stack([F.linear(rows, *head) for rows, head in zip(batch, heads, strict=True)])


def _probabilities(batch: Sequence[torch.Tensor], heads: Sequence[Head]) -> torch.Tensor:
    return _logits(batch, heads).softmax(-1)


def _descend(optimiser: torch.optim.Optimizer, loss: torch.Tensor) -> None:
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()


def _random_head(n_clusters: int, width: int, generator: torch.Generator, device: torch.device) -> Head:
    bound = 1 / math.sqrt(width)
    weight, bias = (
        torch.empty(shape).uniform_(-bound, bound, generator=generator).to(device).requires_grad_()
        for shape in ((n_clusters, width), (n_clusters,))
    )
    return weight, bias


def _batches(
    spaces: Sequence[Rows], batch_size: int, seed: int, device: torch.device
) -> Iterator[list[torch.Tensor]]:
    n_rows = len(spaces[0])
    if n_rows <= batch_size:
        yield from itertools.repeat(_gather(spaces, np.arange(n_rows), device))
    rng = np.random.default_rng(seed)
    while True:
        yield _gather(spaces, np.sort(rng.choice(n_rows, batch_size, replace=False)), device)


def _gather(spaces: Sequence[Rows], rows: np.ndarray, device: torch.device) -> list[torch.Tensor]:
    return [torch.from_numpy(space[rows]).to(device, torch.float32) for space in spaces]
