import numpy as np
import pytest

from edgediag.evaluation.gaussians import emphasize_directions, fit_gaussians
from edgediag.evaluation.guards import GuardRules
from edgediag.evaluation.novelty import NoveltyData, fit_novelty
from edgediag.storage.novelty import RUN_WINDOWS, NoveltyModel

WIDTH = 12
NAMES = tuple(f"feature[{index}]" for index in range(WIDTH))


def draw_points(rng, count, *center):
    return (rng.standard_normal((count, WIDTH)) + np.pad(center, (0, WIDTH - len(center)))).astype(np.float32)


def fit_classes(centers, rules, drift=0.0):
    """Fit classes around `centers`, with each window as its own features.

    The last quarter of the first class's held-out windows is shifted by `drift`.
    """
    rng = np.random.default_rng(0)

    def draw_classes(count):
        windows = np.concatenate([draw_points(rng, count, *center) for center in centers])
        return windows, np.repeat(range(len(centers)), count)

    held_out, (run_windows, run_labels) = draw_classes(400), draw_classes(24 * RUN_WINDOWS)
    held_out[0][300:400, -1] += drift
    data = NoveltyData(draw_classes(500), [held_out], (run_windows, run_labels[::RUN_WINDOWS]))
    return fit_novelty(data, lambda windows: (None, windows), rules, NAMES)


def get_familiar_radius(model, label):
    """Return the largest distance from the mean at which a window of a unit-variance class is familiar."""
    return 1 / np.linalg.svd(model.scaled_whiteners[model.classes == label][0], compute_uv=False).mean()


def test_the_score_is_the_mahalanobis_distance_in_any_units():
    rng = np.random.default_rng(0)
    features, probes = (
        draw_points(rng, 4000) @ (np.eye(WIDTH) + 0.1 * rng.standard_normal((WIDTH, WIDTH))),
        draw_points(rng, 5),
    )
    labels, units = np.zeros(4000, int), 10.0 ** rng.uniform(-1, 1, WIDTH)
    centered = probes - features.mean(0)
    exact = np.sqrt(np.einsum("ni,ij,nj->n", centered, np.linalg.inv(np.cov(features.T)), centered))
    scores = fit_gaussians(features, labels).score_windows(probes, labels[:5])
    assert scores == pytest.approx(exact, rel=0.1)
    assert fit_gaussians(features * units, labels).score_windows(probes * units, labels[:5]) == pytest.approx(
        scores, rel=1e-3
    )


def test_emphasized_features_count_twice():
    features, labels = draw_points(np.random.default_rng(0), 4000), np.zeros(4000, int)
    scores = fit_gaussians(features, labels, emphasized_count=2).score_windows(
        9 * np.eye(WIDTH, dtype=np.float32), labels[:WIDTH]
    )
    assert scores == pytest.approx([9] * (WIDTH - 2) + [18, 18], rel=0.1)


def test_the_gap_between_two_conditions_of_a_class_is_not_familiar():
    rng = np.random.default_rng(0)
    features = np.concatenate(
        [draw_points(rng, 300, *[shift] * 6) for shift in (-6, 6)] + [draw_points(rng, 600, *[0] * 11, 50)]
    )
    model = fit_gaussians(features, np.repeat([0, 1], 600))
    assert model.classes.tolist() == [0, 0, 1]
    between, familiar = (
        model.score_windows(points, np.zeros(300, int)) for points in (draw_points(rng, 300), features[:300])
    )
    assert between.min() > familiar.max()


def test_a_feature_that_never_varied_gives_finite_scores_and_nan_an_infinite_one():
    features = draw_points(np.random.default_rng(0), 200)
    features[:, 0] = 0
    model = NoveltyModel.from_bytes(fit_gaussians(features, np.zeros(200, int)).to_bytes())
    features[0, 0], features[1, 1] = 5, np.nan
    scores = model.score_windows(features, np.zeros(200, int))
    assert 100 < scores[0] < scores[1] == np.inf
    assert scores[2:].max() < 8


def test_a_limit_is_wider_where_no_other_class_is_near_but_less_so_for_the_healthy_class():
    centers = [(0,), (6,), (0, 100), (0, -100)]
    model = fit_classes(centers, GuardRules(("near", "close", "far", "healthy"), healthy="healthy")).model
    near, _, far, healthy = (get_familiar_radius(model, label) for label in range(4))
    assert (far / near, healthy / near) == pytest.approx((2 / 1.3, 1.5 / 1.3), rel=0.15)


def test_a_class_that_drifts_gets_a_limit_at_which_the_guard_holds():
    rules = GuardRules(("scarce", "other"), rare=("scarce",))
    steady, drifting = (fit_classes([(0,), (6,)], rules, drift) for drift in (0, 12))
    assert steady.false_rejection_rates[0] == 0 < drifting.false_rejection_rates[0] <= 0.02
    assert get_familiar_radius(drifting.model, 0) > 2 * get_familiar_radius(steady.model, 0)


def test_the_margin_is_bounded_however_far_a_class_drifts():
    model = fit_classes([(0,), (6,)], GuardRules(("scarce", "other"), rare=("scarce",)), drift=100).model
    assert model.limits[0] < 3.1 * 100


def test_emphasized_directions_lengthen_only_their_own_distances():
    model = fit_gaussians(draw_points(np.random.default_rng(0), 4000), np.zeros(4000, int))
    probes, guesses = 5 * np.eye(WIDTH, dtype=np.float32), np.zeros(WIDTH, int)
    emphasized = emphasize_directions(model, 0, probes[3:4])
    ratios = emphasized.score_windows(probes, guesses) / model.score_windows(probes, guesses)
    assert ratios == pytest.approx(np.where(np.arange(WIDTH) == 3, np.sqrt(1 + 0.15 * WIDTH), 1), rel=0.02)


def test_a_small_shift_shows_in_a_run_though_not_in_its_windows():
    model, rng = fit_classes([(0,), (6,)], GuardRules(("a", "b"))).model, np.random.default_rng(1)
    familiar, shifted, guesses = draw_points(rng, 800), draw_points(rng, 800, 0, 4.5), np.zeros(800, int)

    def flag_runs(windows, *span):
        return model.score_runs(windows.reshape(100, RUN_WINDOWS, -1).mean(1), guesses[:100], *span) > 1

    assert np.mean(model.score_windows(shifted, guesses) > 1) < 0.3
    assert flag_runs(shifted).mean() > 0.9
    assert not flag_runs(familiar).any()
    assert not flag_runs(shifted, 1).any()


def test_stored_model_keeps_its_limits_and_feature_names_apart_from_the_statistics():
    model = NoveltyModel.from_bytes(fit_classes([(0,), (6,)], GuardRules(("a", "b"))).model.to_bytes())
    points, guesses = draw_points(np.random.default_rng(1), 2000), np.zeros(2000, int)
    distances = model.compute_distances(points, guesses)
    assert model.feature_names == NAMES
    assert np.mean(distances**2) == pytest.approx(WIDTH, rel=0.1)  # a chi-squared variable, whatever the limit is
    assert model.limits[0] > np.quantile(distances, 0.99)
    assert model.score_windows(points, guesses) == pytest.approx(distances / model.limits[0])
