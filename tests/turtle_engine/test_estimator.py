"""What users of `Turtle` can rely on."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from safetensors.numpy import load, save
from sklearn.datasets import load_digits, make_blobs
from sklearn.utils.estimator_checks import parametrize_with_checks

from embedstore.errors import InputError
from turtle_engine import PaperRecipe, Turtle
from turtle_engine.baselines import kmeans_labels, linear_probe
from turtle_engine.encoder import TaskEncoder
from turtle_engine.metrics import clustering_accuracy
from turtle_engine.solver import fit, inputs

SHORT_RECIPE = PaperRecipe(steps=150, outer_rate=1e-2, inner_rate=1e-2)


def embeddings(sizes, noise=1.0, seed=0):
    """Shuffled classes, seen in two noisy spaces of unlike scale and offset."""
    rng = np.random.default_rng(seed)
    classes = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    spaces = [
        scale * (rng.normal(size=(len(sizes), width))[classes] + rng.normal(3, noise, (len(classes), width)))
        for width, scale in ((48, 0.1), (64, 5))
    ]
    return [space.astype(np.float32) for space in spaces], classes


def first_of_each(classes, count, n_classes=None):
    known = np.full(len(classes), -1)
    for number in range(n_classes or classes.max() + 1):
        known[np.flatnonzero(classes == number)[:count]] = number
    return known


@pytest.fixture(scope="module")
def digits():
    pixels, classes = load_digits(return_X_y=True)
    return pixels, classes, Turtle(10, random_state=0).fit(pixels)


class Lazy:
    """Stands in for a store's vectors, and records the most rows read at once."""

    ndim, dtype = 2, np.dtype(np.float16)

    def __init__(self, values):
        self.values, self.shape, self.largest_read = values.astype(np.float16), values.shape, 0

    def __len__(self):
        return len(self.values)

    def __getitem__(self, rows):
        block = self.values[rows]
        self.largest_read = max(self.largest_read, len(block))
        return block

    def __array__(self, dtype=None, copy=None):
        return self[:]


def one_cluster_checks(estimator):
    names = ["dont_overwrite_parameters", "methods_subset_invariance"]
    names += ["fit2d_1feature", "fit2d_1sample", "fit2d_predict1d"]
    return {f"check_{name}": "it sets n_clusters=1, which is refused" for name in names}


@parametrize_with_checks([Turtle(), Turtle(3)], expected_failed_checks=one_cluster_checks)
def test_scikit_learn_s_checks(estimator, check):
    check(estimator)


class TestAccuracy:
    def test_handwritten_digits_come_out_better_than_with_k_means(self, digits):
        pixels, classes, fitted = digits
        baseline = clustering_accuracy(classes, kmeans_labels([pixels], 10, [pixels]))
        assert clustering_accuracy(classes, fitted.labels_) > baseline + 0.03

    @pytest.mark.parametrize("sizes", [[40] * 12, [400, 150, 60, 30, 15, 15]])
    def test_classes_of_any_sizes_are_found_and_numbered_largest_first(self, sizes):
        spaces, classes = embeddings(sizes)
        labels = Turtle(len(sizes), random_state=0).fit_predict(spaces)
        assert clustering_accuracy(classes, labels) == 1
        assert np.bincount(labels).tolist() == sizes

    @pytest.mark.parametrize(
        "centres",
        [[[0, 0], [8, 0], [0, 8]], [[0, 0], [8, 8], [16, 16]], 25 * np.eye(3, 256, -1)],
        ids=["around the origin", "in one direction", "in many dimensions"],
    )
    def test_blobs_of_900_90_and_10_do_not_come_back_as_thirds(self, centres):
        points, classes = make_blobs([900, 90, 10], centers=centres, random_state=0)
        np.testing.assert_array_equal(Turtle(3, random_state=0).fit_predict(points), classes)

    def test_a_space_of_noise_or_of_constants_does_no_harm(self):
        (space, _), classes = embeddings([60] * 5)
        for useless in (np.random.default_rng(1).normal(size=(300, 40)), np.ones((300, 40))):
            assert (
                clustering_accuracy(classes, Turtle(5, random_state=0).fit_predict([space, useless])) > 0.98
            )

    @pytest.mark.parametrize("scale", [1e-20, 1e20])
    def test_the_unit_of_measure_does_not_matter(self, scale):
        spaces, classes = embeddings([30] * 4)
        labels = Turtle(4, random_state=0).fit_predict([scale * space for space in spaces])
        assert clustering_accuracy(classes, labels) == 1

    def test_copies_and_zero_rows_do_not_upset_the_rest(self):
        (space, _), classes = embeddings([50] * 4)
        padded = np.vstack([space, np.repeat(space[:3], 60, axis=0), np.zeros((20, 48))])
        labels = Turtle(4, random_state=0).fit_predict(padded)
        assert clustering_accuracy(classes, labels[:200]) == 1
        np.testing.assert_array_equal(labels[200:380], np.repeat(labels[:3], 60))

    def test_bursts_of_near_copies_are_not_taken_for_classes(self):
        spaces, classes = embeddings([40] * 6, noise=1.5)
        rng = np.random.default_rng(0)
        bursts = [
            np.repeat(s, 12, 0) + rng.normal(0, 0.05 * s.std(), (12 * len(s), s.shape[1])) for s in spaces
        ]
        assert clustering_accuracy(np.repeat(classes, 12), Turtle(random_state=0).fit_predict(bursts)) > 0.98

    @pytest.mark.parametrize("n_classes", [4, 40])
    def test_tight_classes_are_not_taken_for_bursts(self, n_classes):
        assert Turtle(random_state=0).fit(embeddings([20] * n_classes, noise=0.1)[0]).n_clusters_ == n_classes

    @given(data=st.data(), shape=st.tuples(st.integers(2, 30), st.sampled_from([1, 2, 5, 40])))
    def test_no_cluster_is_empty_up_to_the_number_of_distinct_rows(self, data, shape):
        rows = data.draw(arrays(np.int8, shape, elements=st.integers(-3, 3)))
        rows[0, 0] = 4  # so that at least two are distinct
        n_clusters = data.draw(st.integers(2, len(np.unique(rows, axis=0))))
        fitted = Turtle(n_clusters, random_state=0).fit(rows)
        assert set(fitted.labels_) == set(range(n_clusters))
        assert ((fitted.confidence_ >= 0) & (fitted.confidence_ < 1)).all()


class TestResults:
    def test_the_same_seed_gives_the_same_result_and_the_input_is_unchanged(self, digits):
        pixels, _, fitted = digits
        copy = pixels.astype(np.float32)
        again = Turtle(10, random_state=0).fit(copy)
        np.testing.assert_array_equal(again.labels_, fitted.labels_)
        np.testing.assert_array_equal(again.confidence_, fitted.confidence_)
        np.testing.assert_array_equal(copy, pixels)

    def test_predictions_and_probabilities_agree_with_the_labels(self, digits):
        pixels, _, fitted = digits
        probabilities = fitted.predict_proba(pixels)
        np.testing.assert_array_equal(fitted.predict(pixels), fitted.labels_)
        np.testing.assert_array_equal(fitted.predict(pixels[5:6]), fitted.labels_[5:6])
        np.testing.assert_array_equal(probabilities.argmax(1), fitted.labels_)
        np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)

    def test_new_rows_get_the_cluster_of_their_class(self):
        spaces, classes = embeddings([80, 60, 40, 30])
        fitted = Turtle(4, random_state=0).fit([space[:150] for space in spaces])
        assert clustering_accuracy(classes, fitted.predict(spaces)) == 1

    def test_confidence_ranks_errors_last_without_ties(self, digits):
        _, classes, fitted = digits
        sure, unsure = np.array_split(np.argsort(-fitted.confidence_), 2)
        errors = [1 - clustering_accuracy(classes[half], fitted.labels_[half]) for half in (sure, unsure)]
        assert errors[0] < errors[1] / 3
        assert 0 <= fitted.confidence_.min() < fitted.confidence_.max() < 1
        assert len(np.unique(fitted.confidence_)) > 0.99 * len(classes)

    @pytest.mark.parametrize("settings", [{}, {"solver": "paper", "recipe": SHORT_RECIPE}])
    def test_a_saved_encoder_reproduces_the_fit(self, settings):
        spaces, classes = embeddings([40] * 3)
        fitted = Turtle(3, random_state=0, **settings).fit(spaces)
        encoder = TaskEncoder.from_tensors(load(save(fitted.encoder_.to_tensors())))
        labels, confidence = encoder.label(spaces)
        np.testing.assert_array_equal(labels, fitted.labels_)
        np.testing.assert_array_equal(confidence, fitted.confidence_)
        assert clustering_accuracy(classes, labels) == 1
        assert (encoder.n_clusters, fitted.structure_.found, fitted.k_search_) == (3, True, None)
        assert len(fitted.suspects_) == 0

    def test_large_spaces_are_read_in_blocks_and_searched_on_a_sample(self, monkeypatch):
        monkeypatch.setattr(fit, "SAMPLED_ROWS", 400)
        spaces, classes = embeddings([4000, 3000, 2000, 500])
        lazy, reports = [Lazy(space) for space in spaces], []
        labels = Turtle(4, random_state=0, on_progress=reports.append).fit_predict(lazy)
        np.testing.assert_array_equal(labels, classes)
        assert max(space.largest_read for space in lazy) <= inputs.BLOCK_ROWS
        last = {report.stage: report for report in reports}
        assert list(last) == ["Finding neighbours", "Searching", "Refitting on all rows", "Labelling"]
        assert all(report.done == report.total for report in last.values())

    @pytest.mark.gpu
    @pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")
    def test_a_gpu_agrees_with_the_cpu_and_with_itself(self, monkeypatch):
        monkeypatch.setattr(fit, "SAMPLED_ROWS", 400)
        spaces, classes = embeddings([300, 200, 100, 50])
        known = first_of_each(classes, 3, n_classes=2)
        first, second = (Turtle(random_state=0, device="cuda").fit(spaces, known=known) for _ in range(2))
        np.testing.assert_array_equal(first.labels_, classes)
        np.testing.assert_array_equal(first.confidence_, second.confidence_)
        np.testing.assert_array_equal(first.encoder_.label(spaces, "cpu")[0], classes)


class TestCounting:
    @pytest.mark.parametrize("sizes", [[100, 100], [200, 80, 40, 20, 20], [25] * 23])
    def test_clear_classes_are_counted_exactly(self, sizes):
        fitted = Turtle(random_state=0).fit(embeddings(sizes)[0])
        search = fitted.k_search_
        assert fitted.n_clusters_ == search.best == len(sizes)
        assert search.candidates[np.argmax(search.scores)] == search.best
        assert search.candidates == tuple(sorted(set(search.candidates)))
        assert len(search.runners_up) == 3
        assert set(search.runners_up) <= set(search.candidates) - {search.best}

    def test_the_count_of_digits_is_within_30_percent(self, digits):
        assert 7 <= Turtle(random_state=0).fit(digits[0]).n_clusters_ <= 13

    def test_two_rows_are_two_clusters(self):
        assert sorted(Turtle(random_state=0).fit_predict([[0.0, 1.0], [2.0, 3.0]])) == [0, 1]

    def test_noise_is_said_to_have_no_structure(self, digits):
        assert (
            not Turtle(random_state=0).fit(np.random.default_rng(0).normal(size=(300, 32))).structure_.found
        )
        assert digits[2].structure_.found


class TestKnownLabels:
    def test_ten_a_class_beat_both_the_probe_and_discovery_alone(self, digits):
        pixels, classes, alone = digits
        known = first_of_each(classes, 10)
        probed = linear_probe([pixels[known >= 0]], known[known >= 0], [pixels])
        guided = Turtle(10, random_state=0).fit_predict(pixels, known=known)
        assert np.mean(guided == classes) >= np.mean(probed == classes)
        assert np.mean(guided == classes) >= clustering_accuracy(classes, alone.labels_)

    @pytest.mark.parametrize("n_clusters", [5, "auto"])
    @pytest.mark.parametrize("n_known", [1, 2])
    def test_known_classes_keep_their_numbers_and_the_rest_follow_by_size(self, n_clusters, n_known):
        spaces, classes = embeddings([20, 40, 90, 70, 30][2 - n_known :])
        n_clusters = n_clusters if n_clusters == "auto" else classes.max() + 1
        fitted = Turtle(n_clusters, random_state=0).fit(spaces, known=first_of_each(classes, 2, n_known))
        np.testing.assert_array_equal(fitted.labels_, classes)
        assert len(fitted.suspects_) == 0

    @pytest.mark.parametrize("per_class", [5, 60])
    def test_wrong_labels_are_overruled_and_listed(self, per_class):
        spaces, classes = embeddings([60] * 4)
        known = first_of_each(classes, per_class)
        wrong = np.sort([np.flatnonzero(known == number)[0] for number in (0, 2)])
        known[wrong] += 1
        fitted = Turtle(4, random_state=0).fit(spaces, known=known)
        np.testing.assert_array_equal(fitted.suspects_, wrong)
        np.testing.assert_array_equal(fitted.labels_, classes)

    def test_labels_can_draw_a_border_where_there_is_no_gap(self):
        points = np.random.default_rng(0).normal(size=(600, 2)) * [3, 1]
        classes = (points[:, 1] > 0).astype(int)
        labels = Turtle(2, random_state=0).fit_predict(points, known=first_of_each(classes, 30))
        assert np.mean(labels == classes) > 0.9


ROWS = np.random.default_rng(0).normal(size=(12, 3))


def spoiled(value):
    rows = ROWS.copy()
    rows[7, 1] = value
    return rows


@pytest.mark.parametrize(
    ("settings", "X", "known", "message"),
    [
        ({"n_clusters": 1}, ROWS, None, "2 or more"),
        ({"n_clusters": 2.5}, ROWS, None, "2 or more"),
        ({"n_clusters": "many"}, ROWS, None, "2 or more"),
        ({"n_clusters": 13}, ROWS, None, "13 clusters need as many distinct rows, and there are 12"),
        ({"n_clusters": 4}, np.tile(ROWS[:3], (9, 1)), None, "there are 3"),
        ({"n_clusters": 4, "solver": "paper"}, np.tile(ROWS[:3], (9, 1)), None, "there are 3"),
        ({}, np.zeros((9, 4)), None, "there are 1"),
        ({}, [ROWS, spoiled(np.nan)], None, "Row 7 of space 1 holds NaN or infinity"),
        ({}, spoiled(-np.inf), None, "Row 7 of space 0"),
        ({}, [ROWS, ROWS[:5]], None, r"unequal numbers of rows \(12, 5\)"),
        ({}, ROWS[0], None, "2D array"),
        ({"solver": "slow"}, ROWS, None, "no solver 'slow'"),
        ({"solver": "paper"}, ROWS, None, "cannot estimate"),
        ({"recipe": SHORT_RECIPE}, ROWS, None, "takes no recipe"),
        ({"solver": "paper-grid", "n_clusters": 2}, ROWS, [0, 1] * 6, "cannot use known labels"),
        ({"n_clusters": 2}, ROWS, [0, 1, 2] * 4, "name 3 classes"),
        ({}, ROWS, [0, 1], "one integer for each of the 12 rows"),
        ({}, ROWS, [0.5] * 12, "one integer"),
        ({}, ROWS, [0, -2] * 6, "holds -2"),
        ({}, ROWS, [0, 2] * 6, "no row of class 1"),
    ],
)
def test_bad_input_is_refused_by_name(settings, X, known, message):
    with pytest.raises(InputError, match=message):
        Turtle(**settings).fit(X, known=known)


def test_an_encoder_refuses_other_spaces_and_missing_tensors():
    spaces, _ = embeddings([10, 10])
    fitted = Turtle(2, random_state=0).fit(spaces)
    with pytest.raises(InputError, match=r"64 \+ 48 features, but Turtle is expecting 48 \+ 64"):
        fitted.predict(spaces[::-1])
    tensors = fitted.encoder_.to_tensors()
    for name in tensors:
        with pytest.raises(InputError, match="not a whole task encoder"):
            TaskEncoder.from_tensors({key: value for key, value in tensors.items() if key != name})
