import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

from turtle_engine.metrics import score_clustering


def assert_as_in_scikit_learn(classes, clusters):
    scores = score_clustering(classes, clusters)
    expected = normalized_mutual_info_score(classes, clusters, average_method="geometric")
    assert (scores.nmi, scores.ari) == pytest.approx(
        (expected, adjusted_rand_score(classes, clusters)), abs=1e-9
    )


@pytest.mark.filterwarnings("ignore:The number of unique classes")
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(-1, 3)), min_size=1, max_size=30))
def test_small_labellings(pairs):
    assert_as_in_scikit_learn(*zip(*pairs, strict=True))


@pytest.mark.filterwarnings("ignore:The number of unique classes")
@pytest.mark.parametrize("classes", [[0, 0, 0], [0, 1, 2], [0, 0, 1]])
@pytest.mark.parametrize("clusters", [[5, 5, 5], [2, 1, 0], [1, 1, 0]])
def test_one_group_and_a_group_for_each_row(classes, clusters):
    assert_as_in_scikit_learn(classes, clusters)


def test_counts_of_pairs_do_not_overflow():
    classes, noise = np.random.default_rng(0).integers(0, 2, (2, 300_000))
    assert_as_in_scikit_learn(classes, classes + noise)
