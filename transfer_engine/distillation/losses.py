"""The losses of distillation. Each leaves mixed precision, as its arithmetic is delicate."""

import torch
import torch.nn.functional as F

from transfer_engine.examples.examples import VOID
from transfer_engine.networks.deeplab import resized

CONTRASTIVE_TEMPERATURE = 0.07
RAREST_SHARE = 1e-3  # a few stray pixels of a class must not outweigh the rest


def label_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    """Cross-entropy, of images or of pixels. A batch that is all void gives zero.

    Pixels of rare classes weigh more: mean IoU counts a pedestrian as much as the road.
    """
    logits, labels = logits.float(), labels.long()
    if logits.ndim == 2:
        return F.cross_entropy(logits, labels)
    counts = torch.bincount(labels.flatten() - VOID, minlength=logits.shape[1] + 1)[1:]
    weights = (counts + RAREST_SHARE * labels.numel()).rsqrt()
    total = F.cross_entropy(
        resized(logits, labels.shape[1:]), labels, weights, ignore_index=VOID, reduction="sum"
    )
    return total / (weights * counts).sum().clamp(min=1e-6)


def prediction_loss(student: torch.Tensor, teacher: torch.Tensor, temperature: float = 1.0) -> torch.Tensor:
    """T² KL(teacher ‖ student), of images or of pixels. Classes are on axis 1."""
    student, teacher = student.float(), teacher.float()
    if student.ndim == 4:  # on a grid finer than both, where edges lie as they will in a mask
        grid = tuple(2 * max(sides) for sides in zip(student.shape[2:], teacher.shape[2:], strict=True))
        student, teacher = resized(student, grid), resized(teacher, grid)
    ours, theirs = (F.log_softmax(logits / temperature, dim=1) for logits in (student, teacher))
    return temperature**2 * (theirs.exp() * (theirs - ours)).sum(1).mean()


def cosine_loss(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    """One minus the cosine, of images or of the student's patches."""
    teacher = teacher.float() if teacher.ndim == 2 else resized(teacher.float(), student.shape[2:])
    return 1 - F.cosine_similarity(student.float(), teacher).mean()


def contrastive_loss(student: torch.Tensor, teacher: torch.Tensor) -> torch.Tensor:
    """Each vector must pick out its own image's among those of the other side."""
    with torch.autocast(student.device.type, enabled=False):
        scores = F.normalize(student.float()) @ F.normalize(teacher.float()).T / CONTRASTIVE_TEMPERATURE
    own = torch.arange(len(scores), device=scores.device)
    return (F.cross_entropy(scores, own) + F.cross_entropy(scores.T, own)) / 2
