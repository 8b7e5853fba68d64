"""From the labelling of a sample to a task encoder for all rows."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F

from embedstore.arrays import Rows
from embedstore.errors import InputError
from embedstore.progress import OnProgress, Progress
from turtle_engine.encoder import TaskEncoder
from turtle_engine.solver.alternation import Labelling
from turtle_engine.solver.inputs import read_blocks
from turtle_engine.solver.pieces import one_hot
from turtle_engine.solver.problem import Problem

# By how many nats a revived cluster wins its row: well above rounding, too little to take others.
REVIVAL_MARGIN = 0.1


def as_encoder(problem: Problem, labelling: Labelling) -> TaskEncoder:
    weight = F.normalize(labelling.sums) / labelling.temperature
    return TaskEncoder([(weight, labelling.bias)], [*problem.features.projections, labelling.projection])


def refit_on_all_rows(
    encoder: TaskEncoder, labelling: Labelling, spaces: Sequence[Rows], on_progress: OnProgress
) -> TaskEncoder:
    """One streamed step of the alternation, so that centroids rest on all rows and not only the sample."""
    weight, bias = encoder.heads[0]
    sums, done = labelling.sums.clone(), 0
    for block in read_blocks(spaces, weight.device):
        points = encoder.embed(block)
        sums += one_hot(F.linear(points, weight, bias).argmax(1), len(bias)).T @ points
        done += len(points)
        on_progress(Progress("Refitting on all rows", done, len(spaces[0])))
    return replace(encoder, heads=[(F.normalize(sums) / labelling.temperature, bias)])


def revive_empty_clusters(encoder: TaskEncoder, problem: Problem, labelling: Labelling) -> TaskEncoder:
    """Gives each cluster that wins no sampled row one: a row of its class if known, else the worst fitted."""
    weight, bias = (part.clone() for part in encoder.heads[0])
    points = labelling.projection(problem.features.rows)
    logits = F.linear(points, weight, bias)
    for _ in range(2 * len(bias)):
        best, labels = logits.max(1)
        sizes = labels.bincount(minlength=len(bias))
        if sizes.all():
            return replace(encoder, heads=[(weight, bias)])
        empty = int(sizes.argmin())
        fit = best - bias[labels]
        spare = sizes[labels] > 1
        own = spare & (problem.known == empty)
        row = int(fit.masked_fill(~(own if own.any() else spare), torch.inf).argmin())
        weight[empty] = points[row] / labelling.temperature
        bias[empty] = best[row] + REVIVAL_MARGIN - weight[empty] @ points[row]
        logits[:, empty] = points @ weight[empty] + bias[empty]
    raise InputError(f"The rows are too nearly alike to fill {len(bias)} clusters; ask for fewer.")
