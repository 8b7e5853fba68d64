import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.manifold import TSNE, trustworthiness

from turtle_engine.report.tsne import tsne


def test_neighbours_are_kept_as_well_as_by_scikit_learn():
    digits = load_digits().data[:400].astype(np.float32)
    ours, theirs = tsne(digits, 0), TSNE(max_iter=400, random_state=0).fit_transform(digits)
    assert trustworthiness(digits, ours) > trustworthiness(digits, theirs) - 0.005
    np.testing.assert_array_equal(tsne(digits, 0), ours)


@pytest.mark.parametrize("count", [2, 3, 7, 200])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_copies_of_two_rows_make_two_places(count, scale):
    kinds = np.arange(count) % 2
    positions = tsne(scale * np.eye(5, dtype=np.float32)[kinds], 0)
    assert positions.shape == (count, 2) and np.isfinite(positions).all()
    assert (positions[0] != positions[1]).any()
