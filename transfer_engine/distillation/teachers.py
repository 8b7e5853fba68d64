"""Stage 1: a teacher is a head on cached features. Its backbone is never loaded."""

from dataclasses import dataclass

import torch

from embedstore import Space
from transfer_engine.distillation.objectives import Logits
from transfer_engine.networks.heads import DenseHead, PooledHead
from transfer_engine.training.frozen import Need, fit_pooled_head
from transfer_engine.training.precision import autocast, training_dtype
from turtle_engine import Run


@dataclass(frozen=True)
class Teacher:
    """`logits` takes a batch of features from each of `spaces`."""

    spaces: list[Space]
    logits: Logits


def probe_teacher(need: Need, classes: int, device: torch.device) -> Teacher:
    fit_pooled_head(head := PooledHead(need.spaces, classes), need)
    return Teacher(list(need.spaces), head.requires_grad_(False).to(device).logits)


def dense_teacher(head: DenseHead, spaces: list[Space], device: torch.device) -> Teacher:
    dtype = training_dtype(head.requires_grad_(False), device)

    def logits(*features: torch.Tensor) -> torch.Tensor:
        with autocast(device, dtype):
            return head.logits(*features).float()

    return Teacher(spaces, logits)


def run_teacher(run: Run, device: torch.device) -> Teacher:
    encoder = run.encoder().to(device)

    def logits(*features: torch.Tensor) -> torch.Tensor:
        with autocast(device, torch.float32):
            return encoder.logits([rows.float() for rows in features])

    return Teacher(run.spaces, logits)
