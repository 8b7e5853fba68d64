"""The losses of distillation. Each leaves mixed precision, as its arithmetic is delicate."""

import torch
import torch.nn.functional as F

from transfer_engine.networks.deeplab import resized

CONTRASTIVE_TEMPERATURE = 0.07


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
