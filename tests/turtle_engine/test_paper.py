import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import make_blobs

from turtle_engine import PaperRecipe, Turtle, paper
from turtle_engine.baselines import kmeans_labels, linear_probe
from turtle_engine.hume import hume_labels, sparsemax
from turtle_engine.metrics import clustering_accuracy, score_clustering

POINTS, CLASSES = make_blobs(240, 24, centers=4, center_box=(-3, 3), cluster_std=0.5, random_state=0)
SPACES = [POINTS[:, :10], POINTS[:, 10:]]


@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=30))
def test_accuracy_equals_the_best_of_all_renamings(pairs):
    classes, clusters = np.transpose(pairs)
    best = max(
        np.mean(np.array(renaming)[clusters] == classes) for renaming in itertools.permutations(range(4))
    )
    assert clustering_accuracy(classes, clusters) == pytest.approx(best)


def test_scores_of_a_case_worked_by_hand():
    scores = score_clustering(list("aabb"), [7, 7, 3, 5])
    assert (scores.accuracy, scores.nmi, scores.ari) == pytest.approx((3 / 4, math.sqrt(2 / 3), 4 / 7))


def test_the_loss_of_uniform_guesses():
    spaces, clusters, weight = 2, 5, 10
    loss = paper.outer_loss(
        torch.full((spaces, 8, clusters), 1 / clusters), torch.zeros(spaces, 8, clusters), weight
    )
    assert loss.item() == pytest.approx(spaces * (1 - weight) * math.log(clusters))


def test_the_cross_entropy_alone_moves_the_encoder():
    recipe = PaperRecipe(steps=2, entropy_weight=0)
    first, second = paper.paper_steps(SPACES, 4, recipe, seed=0, device=torch.device("cpu"))
    assert all(not torch.equal(before[0], after[0]) for before, after in zip(first, second, strict=True))


@pytest.mark.parametrize("options", [{}, {"warm_start": True}, {"batch_size": 100}])
def test_the_paper_s_solver_recovers_even_blobs(options):
    recipe = PaperRecipe(steps=100, inner_rate=0.01, outer_rate=0.02, **options)
    turtle = Turtle(4, solver="paper", recipe=recipe, random_state=0).fit(SPACES)
    assert clustering_accuracy(CLASSES, turtle.labels_) > 0.97
    np.testing.assert_array_equal(turtle.predict(SPACES), turtle.labels_)


def test_a_collapsed_run_never_wins_the_selection():
    arbitrary = np.arange(len(CLASSES)) % 4
    collapsed, poor, good = (
        paper.selection_rank(SPACES, labels) for labels in (CLASSES * 0, arbitrary, CLASSES)
    )
    assert collapsed[1] == 1 and collapsed < poor < good


def test_the_grid_search_finds_the_rate_that_works(monkeypatch):
    monkeypatch.setattr(paper, "GRID_RATES", (1e-7, 0.02))
    monkeypatch.setattr(paper, "FOLDS", 3)
    recipe = PaperRecipe(steps=60, inner_steps=3, outer_rate=1e-7)
    single, searched = (
        clustering_accuracy(
            CLASSES, Turtle(4, solver=solver, recipe=recipe, random_state=0).fit_predict(SPACES)
        )
        for solver in ("paper", "paper-grid")
    )
    assert single < searched == 1


def test_sparsemax_projects_onto_the_simplex():
    logits = torch.tensor([[1.0, 0.6, -1.0], [5.0, 0.0, 0.0], [0.0, 0.0, 0.0]])
    torch.testing.assert_close(sparsemax(logits), torch.tensor([[0.7, 0.3, 0], [1, 0, 0], [1 / 3] * 3]))


def test_each_baseline_labels_rows_that_it_never_saw():
    train, test = [space[:180] for space in SPACES], [space[180:] for space in SPACES]
    assert clustering_accuracy(CLASSES[180:], kmeans_labels(train, 4, test)) == 1
    assert (
        clustering_accuracy(CLASSES[180:], hume_labels(train, 4, test, seed=0, device=torch.device("cpu")))
        == 1
    )
    np.testing.assert_array_equal(linear_probe(train, CLASSES[:180], test), CLASSES[180:])


@pytest.mark.gpu
def test_the_paper_s_solver_and_hume_on_a_gpu():
    recipe = PaperRecipe(steps=100, inner_rate=0.01, outer_rate=0.02)
    by_paper = Turtle(4, solver="paper", recipe=recipe, random_state=0, device="cuda").fit_predict(SPACES)
    by_hume = hume_labels(SPACES, 4, SPACES, seed=0, device=torch.device("cuda"))
    assert min(clustering_accuracy(CLASSES, by_paper), clustering_accuracy(CLASSES, by_hume)) > 0.97
