import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

from embedstore.reports.charts import LineChart
from transfer_engine.distillation.losses import contrastive_loss, cosine_loss, prediction_loss
from transfer_engine.examples.marking import Confusion
from transfer_engine.training.objectives import label_loss


@given(st.integers(0, 1000), st.sampled_from([(5, 4), (2, 4, 3, 5)]), st.floats(0.5, 8))
def test_the_distillation_loss_is_a_divergence(seed, shape, temperature):
    student, teacher = 3 * torch.randn(2, *shape, generator=torch.Generator().manual_seed(seed))
    loss = prediction_loss(student, teacher, temperature).item()
    assert loss > 0 and prediction_loss(teacher, teacher, temperature) == 0
    assert prediction_loss(student + 7, teacher - 3, temperature) == pytest.approx(loss, rel=1e-3)


def test_the_distillation_loss_by_hand():
    teacher, student = torch.tensor([[0.75, 0.25]]).log(), torch.zeros(1, 2)
    expected = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    assert prediction_loss(2 * student, 2 * teacher, 2.0) == pytest.approx(4 * expected)


def test_void_pixels_count_for_nothing():
    logits, mask = torch.tensor([[[[2.0, -9.0]], [[0.0, 9.0]]]]), torch.tensor([[[0, -1]]])
    assert label_loss(logits, mask) == pytest.approx(math.log(1 + math.exp(-2)))
    assert label_loss(logits, torch.full_like(mask, -1)) == 0


def test_the_agnostic_losses_ignore_scale_and_mind_order():
    rows = torch.eye(4)
    assert cosine_loss(3 * rows, rows) == 0 and cosine_loss(rows.roll(1, 0), rows) == 1
    assert contrastive_loss(3 * rows, rows) < 1e-4 and contrastive_loss(rows.roll(1, 0), rows) > 14
    assert cosine_loss(torch.ones(1, 4, 2, 2), torch.ones(1, 4, 5, 7)) == pytest.approx(0, abs=1e-6)


def test_iou_and_matching_by_hand():
    confusion = Confusion(sparse.csr_array([[1, 3, 0], [4, 2, 0], [0, 0, 0]]))
    np.testing.assert_allclose(confusion.ious(), [1 / 8, 2 / 9, np.nan])
    assert (confusion.accuracy(), confusion.matched().accuracy()) == (0.3, 0.7)


@given(st.lists(st.floats(-1e6, 1e6).map(lambda value: round(value, 5)), min_size=1, max_size=5))
def test_any_curve_fits_its_chart(values):
    points = np.array(LineChart.of({"loss": list(enumerate(values))}, "step").lines["loss"])
    assert (points > -1e-3).all() and (points < 1 + 1e-3).all()
