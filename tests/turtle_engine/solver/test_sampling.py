import numpy as np
import torch

from turtle_engine.solver.sampling import draw_sample


def draw(spaces, size, known=None):
    known = np.full(len(spaces[0]), -1) if known is None else known
    return draw_sample(spaces, size, known, np.random.default_rng(0), torch.device("cpu"))


def test_a_sample_holds_the_rows_that_it_names():
    spaces = [np.random.default_rng(width).normal(size=(9000, width)).astype(np.float32) for width in (3, 5)]
    sample = draw(spaces, 5000)
    assert (len(set(sample.rows)), sample.complete) == (5000, False)
    for space, sampled in zip(spaces, sample.spaces, strict=True):
        np.testing.assert_array_equal(sampled, space[sample.rows])


def test_a_few_distinct_rows_are_found_among_many_copies():
    rows = np.zeros((20_000, 4))
    rows[::2] = -0.0
    rows[[17, 9000, 19_999], [0, 1, 1]] = [1, 1, -1]
    sample = draw([rows], 100)
    assert (len(sample.rows), sample.complete) == (4, True)
    assert {17, 9000, 19_999} < set(sample.rows)


def test_rows_that_differ_in_any_one_space_are_distinct():
    assert len(draw([np.zeros((6, 2)), np.eye(6)], 10).rows) == 6


def test_every_known_class_gets_in_and_leaves_room_for_other_rows():
    known = np.repeat([0, 1, 2, -1], [2000, 2, 1, 2000])
    sample = draw([np.arange(len(known))[:, None]], 40, known)
    n_unknown, _, *rare = np.bincount(known[sample.rows] + 1)
    assert rare == [2, 1]
    assert n_unknown > 5
