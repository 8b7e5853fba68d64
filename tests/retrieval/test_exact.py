import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from embedstore import InputError
from embedstore.array_libraries import ArrayLibrary
from embedstore.arrays import unit_length
from retrieval import exact, exact_search, sieve


@pytest.fixture(scope="class", params=["numpy", "torch"])
def either_library(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "numpy":
            patch.setattr(exact, "array_library", lambda device, operations: ArrayLibrary())
        yield


def assert_exact(queries, vectors, k, **options):
    scores = unit_length(queries) @ unit_length(vectors).T
    found, among = exact_search(queries, vectors, k, **options), options.get("among", slice(None))
    np.testing.assert_allclose(found.scores, -np.sort(-scores[:, among])[:, :k], atol=2e-6)
    np.testing.assert_allclose(np.take_along_axis(scores, found.rows, 1), found.scores, atol=2e-6)
    assert all(len(set(rows)) == len(rows) for rows in found.rows.tolist())
    assert np.isin(found.rows, np.arange(len(vectors))[among]).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("spread", [1, 0.3, 0.01], ids=["apart", "in a cone", "closer than rounding"])
def test_half_precision_never_changes_the_neighbours(dtype, spread, monkeypatch):
    monkeypatch.setattr(sieve, "fastest_dtype", lambda device: dtype)
    monkeypatch.setattr(exact, "CPU_BLOCK", 1024)
    monkeypatch.setattr(sieve, "DENSE_SHARE", 1)
    rows = np.random.default_rng(0).normal(0.5, spread, (9001, 24)).astype(np.float16)
    assert_exact(rows[:70], rows, 10, device="cpu")


@pytest.mark.usefixtures("either_library")
@given(st.integers(0, 99), st.integers(1, 40), st.integers(1, 300), st.integers(1, 400))
def test_any_sizes_with_ties_zero_rows_and_negative_scores(seed, n_queries, n_rows, k):
    rng = np.random.default_rng(seed)
    queries, vectors = (rng.integers(-1, 2, (count, 4)).astype(float) for count in (n_queries, n_rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exact, "CPU_BLOCK", 64)
        patch.setattr(exact, "QUERY_BATCH", 17)
        patch.setattr(sieve, "DENSE_SHARE", 0.5)
        assert_exact(queries, vectors, k)
        assert_exact(queries, vectors, k, among=np.flatnonzero(rng.random(n_rows) < 0.5))


@pytest.mark.usefixtures("either_library")
def test_only_rows_above_a_score():
    rows = np.random.default_rng(0).normal(size=(5000, 8))
    found, scores = (
        exact_search(rows[:50], rows, 30, above=0.93),
        unit_length(rows[:50]) @ unit_length(rows).T,
    )
    for ours, theirs in zip(found.rows, scores, strict=True):
        assert set(ours) - {exact.NO_ROW} == set(np.flatnonzero(theirs > 0.93))


@pytest.mark.usefixtures("either_library")
@pytest.mark.parametrize(
    ("queries", "k", "cause"),
    [(np.ones((1, 3)), 1, "4 columns"), (np.eye(4), 0, "at least 1"), (np.eye(4) * np.nan, 1, "NaN")],
)
def test_bad_queries_are_refused(queries, k, cause):
    with pytest.raises(InputError, match=cause):
        exact_search(queries, np.eye(4), k)


@pytest.mark.gpu
def test_a_gpu_finds_the_same_neighbours():
    rows = np.random.default_rng(0).normal(0.5, 1, (200_001, 64)).astype(np.float16)
    assert_exact(rows[:100], rows, 10, device="cuda")


def test_a_row_of_nan_is_never_a_hit():
    with pytest.raises(InputError, match="holds NaN"):
        exact_search(np.array([[1.0, 0]]), np.array([[1, 0], [np.nan, 0], [0, 1]]), 1)
