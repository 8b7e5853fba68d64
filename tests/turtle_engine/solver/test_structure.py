import numpy as np
import pytest
import torch
from sklearn.datasets import make_blobs

from turtle_engine.solver.structure import gaussian_twin, measure_structure


def measure(spaces):
    return measure_structure([torch.tensor(space).float() for space in spaces], 5, np.random.default_rng(0))


@pytest.mark.parametrize("n_rows", [200, 201])
def test_the_twin_keeps_means_and_covariances_within_and_between_spaces(n_rows):
    rows = torch.tensor(make_blobs(n_rows, 7, random_state=0)[0]).float()
    twin = torch.cat(gaussian_twin([rows[:, :3], rows[:, 3:]], np.random.default_rng(0)), dim=1)
    torch.testing.assert_close(twin.mean(0), rows.mean(0), atol=1e-4, rtol=0)
    torch.testing.assert_close(twin.T.cov(), rows.T.cov(), atol=1e-3, rtol=0)


@pytest.mark.parametrize("n_rows", [60, 600])
@pytest.mark.parametrize("width", [2, 10, 100])
def test_shapeless_clouds_have_no_structure(n_rows, width):
    rng = np.random.default_rng(0)
    cloud, other = rng.normal(size=(2, n_rows, width))
    stretched = 5 + cloud / np.arange(1, width + 1)
    seen_again = stretched @ rng.normal(size=(width, 30))
    for spaces in ([cloud], [cloud, other], [rng.random(cloud.shape)], [stretched], [stretched, seen_again]):
        assert not measure(spaces).found


@pytest.mark.parametrize("sizes", [[200, 200], [900, 90, 10], [30] * 8])
@pytest.mark.parametrize("width", [2, 10, 100])
def test_blobs_have_structure(sizes, width):
    structure = measure([make_blobs(sizes, width, cluster_std=0.4, random_state=1)[0]])
    assert structure.found
    assert structure.score <= 1
