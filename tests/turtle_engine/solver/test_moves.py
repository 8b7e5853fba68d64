"""Each fast step of the search, against a slow and obvious version or a case worked by hand."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from turtle_engine.solver import graph as graph_module
from turtle_engine.solver.alternation import Sizes, alternate, held_out_cosines
from turtle_engine.solver.geometry import prepare, shared_view
from turtle_engine.solver.graph import Graph, neighbour_graph
from turtle_engine.solver.merging import Linkage, merge
from turtle_engine.solver.pieces import cut_into_pieces, one_hot
from turtle_engine.solver.sphere import Sphere


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def exact(points):
    return Sphere(points, torch.float32)


def unknown(n_rows):
    return torch.full((n_rows,), -1)


def test_held_out_cosines_equal_refitting_without_each_row():
    points, votes = F.normalize(normal(20, 6)), 3 * normal(20, 4, seed=1).softmax(1)
    others = ~torch.eye(20, dtype=torch.bool)
    slow = torch.stack(
        [F.normalize(votes[rest].T @ points[rest]) @ points[row] for row, rest in enumerate(others)]
    )
    torch.testing.assert_close(held_out_cosines(exact(points), votes, votes.T @ points), slow)


@pytest.mark.parametrize("n_rows", [5, 30, 64, 203])
def test_neighbours_found_in_blocks_and_groups_are_the_exact_ones(monkeypatch, n_rows):
    monkeypatch.setattr(graph_module, "BLOCK_ROWS", 7)
    points = F.normalize(normal(n_rows, 5))
    graph = neighbour_graph(exact(points), 4)
    assert torch.equal(graph.neighbours, torch.cdist(points, points).argsort(1)[:, 1:5])
    torch.testing.assert_close(graph.weights.sum(1), torch.ones(n_rows))


def test_half_precision_keeps_gaps_that_its_cosines_would_lose():
    points = F.normalize(normal(1, 64) + 0.03 * normal(50, 64, seed=1))
    gaps = (1 - points @ points.T).fill_diagonal_(0)
    assert gaps.max() < torch.finfo(torch.bfloat16).eps / 4
    torch.testing.assert_close(Sphere(points, torch.bfloat16).gaps_to(points), gaps, atol=1e-5, rtol=0.05)


def test_an_empty_centre_is_at_a_right_angle_to_all():
    gaps = exact(F.normalize(normal(5, 8))).gaps_to(torch.zeros(1, 8))
    torch.testing.assert_close(gaps, torch.ones(5, 1))


def test_cut_leakage_and_traffic_on_a_ring():
    ring = Graph(torch.tensor([[3, 1], [0, 2], [1, 3], [2, 0]]), torch.full((4, 2), 0.5))
    labels = torch.tensor([0, 0, 0, 1])
    assert ring.cut(labels) == pytest.approx(1 / 2)
    assert ring.leakage(labels, 2) == pytest.approx((1 / 3 + 1) / 2)
    assert ring.traffic(one_hot(labels, 2)).tolist() == [[2, 1], [1, 0]]


@pytest.fixture
def islands():
    """Three groups of 40 rows, each cut into two pieces: pieces g and g + 3 make up group g."""
    pieces = torch.arange(120) % 6
    points = F.normalize(torch.eye(3, 10)[pieces % 3] + 0.05 * normal(120, 10))
    return points, neighbour_graph(exact(points), 10), pieces


def test_merging_joins_the_pieces_of_each_island(islands):
    points, graph, pieces = islands
    merged = merge(one_hot(pieces, 6), 3, graph, points, Linkage(1.5, 0, 1), n_fixed=3)
    assert torch.equal(merged, one_hot(pieces % 3, 3))


def test_merging_never_joins_fixed_clusters(islands):
    points, graph, pieces = islands
    merged = merge(one_hot(pieces, 6), 4, graph, points, Linkage(1.5, 0, 1), n_fixed=4).argmax(1)
    assert merged[:6].tolist() == [0, 1, 2, 3, 1, 2]


def test_pieces_are_pure_and_the_first_grow_from_the_known_rows(islands):
    points, _, groups = islands
    known = unknown(120)
    known[2], known[0] = 0, 1
    pieces = cut_into_pieces(exact(points), 9, known, np.random.default_rng(0)).argmax(1)
    assert all(len((groups[pieces == piece] % 3).unique()) == 1 for piece in range(9))
    assert (pieces[2], pieces[0]) == (0, 1)


def test_equal_sizes_balance_what_a_learned_prior_leaves_uneven():
    classes = (torch.arange(400) >= 320).long()
    features = prepare([normal(400, 64) + 5 * torch.eye(2, 64)[classes]], 2)

    def larger_share(sizes):
        memberships = one_hot(classes, 2)
        for _ in range(3):
            memberships = alternate(features, memberships, unknown(400), sizes, heat=0.1).memberships
        return memberships.mean(0).max().item()

    assert larger_share(Sizes.LEARNED) == pytest.approx(0.8, abs=0.03)
    assert larger_share(Sizes.EQUAL) == pytest.approx(0.5, abs=0.03)


def test_the_shared_view_drops_a_grouping_that_only_one_space_has():
    shared, private = torch.arange(600) % 4, torch.arange(600) // 4 % 4
    first = normal(600, 60) + 4 * torch.eye(4, 60)[shared] + 8 * torch.eye(4, 60).flip(1)[private]
    second = normal(600, 60, seed=1) + 4 * torch.eye(4, 60)[shared]
    graph = neighbour_graph(exact(shared_view(prepare([first, second], 4))), 10)
    assert graph.cut(shared) < 0.05
    assert graph.cut(private) > 0.5


def test_only_data_off_a_shell_is_treated_as_euclidean():
    assert not prepare([normal(200, 64)], 2).euclidean
    assert prepare([normal(200, 3)], 2).euclidean
    assert prepare([normal(200, 64) * torch.linspace(0.1, 3, 200)[:, None]], 2).euclidean
