"""The limits on the level of a healthy window: their calibration, their migration and their effect on a diagnosis."""

from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import force_setattr, replace

from edgediag import Diagnoser
from edgediag.datasets.calibration import calibrate_sensor, widen_healthy_levels
from edgediag.signals.recording import Dataset, Recording
from edgediag.spec.modalities import Modality
from edgediag.spec.sensors import CalibratedSensor, compute_healthy_limits
from edgediag.storage.bundle import open_bundle
from tests.tiny_bundle import CLASSES, WINDOW, add_healthy_levels, make_tone, write_tiny_bundle

pytestmark = pytest.mark.filterwarnings("ignore::edgediag.runtime.diagnoser.NoveltyWarning")

ROOT = Path(__file__).parents[2]
MODALITY = Modality("vibration", ())


def convert_to_format_1(manifest, _):
    force_setattr(manifest, "format_version", 1)
    manifest.modes.update({name: replace(mode, novelty_path=None) for name, mode in manifest.modes.items()})


@pytest.fixture(scope="module")
def bundle_path(tmp_path_factory):
    return write_tiny_bundle(tmp_path_factory.mktemp("levels") / "edge", add_healthy_levels).path


@pytest.fixture(scope="module", params=["native", "onnxruntime"])
def diagnoser(bundle_path, request):
    return Diagnoser(bundle_path, request.param)


@pytest.fixture(scope="module", params=["native", "onnxruntime"])
def format_1_diagnoser(tmp_path_factory, request):
    return Diagnoser(
        write_tiny_bundle(tmp_path_factory.mktemp("levels") / "edge", convert_to_format_1).path, request.param
    )


@pytest.mark.parametrize(
    ("label", "level", "expected"),
    [
        ("healthy", 0.019, None),
        ("healthy", 0.021, "healthy"),
        ("healthy", 0.24, "healthy"),
        ("healthy", 0.26, None),
        ("bearing", 0.01, "bearing"),
        ("bearing", 0.8, "bearing"),
    ],
)
def test_only_the_healthy_label_depends_on_the_level(diagnoser, label, level, expected):
    assert diagnoser.predict(vibration=make_tone(label, level=level)).label == expected


@pytest.mark.parametrize(("level", "expected"), [(0.75, 3), (0.01, 2)])
def test_novelty_is_the_excess_ratio(diagnoser, level, expected):
    assert diagnoser.predict(vibration=make_tone("healthy", level=level)).novelty == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("level", "expected"), [(0.75, "above 0.25"), (0.01, "below 0.02")])
def test_note_names_the_sensor_the_limit_and_the_scale(diagnoser, level, expected):
    summary = diagnoser.diagnose(
        vibration=make_tone("healthy", 9 * WINDOW, level), acoustic=make_tone("healthy", 9 * WINDOW, 0.015)
    )
    assert f"The level of vibration is {expected}" in summary.notes[0]
    assert "scale" in summary.notes[0]


@pytest.mark.parametrize("options", [{"novelty": False}, {"scale": 0.1}])
def test_loud_window_is_healthy_without_novelty_or_with_a_scale(bundle_path, options):
    assert Diagnoser(bundle_path, **options).predict(vibration=make_tone("healthy", level=0.75)).label == "healthy"


def test_format_1_bundle_checks_each_window_separately(format_1_diagnoser):
    results = [format_1_diagnoser.predict(vibration=make_tone("healthy", level=level)) for level in (0.6, 0.13)]
    assert [(result.label, result.novelty) for result in results] == [
        (None, pytest.approx(4, rel=1e-3)),
        ("healthy", None),
    ]
    assert "The level of vibration is above 0.15" in results[0].reason


@pytest.mark.parametrize(("loud_count", "expected"), [(20, "unfamiliar"), (8, "unfamiliar"), (2, "diagnosed")])
def test_format_1_bundle_checks_a_recording(format_1_diagnoser, loud_count, expected):
    gains = np.repeat(np.where(np.arange(20) < loud_count, 8, 1), WINDOW)
    summary = format_1_diagnoser.diagnose(vibration=gains * make_tone("healthy", 20 * WINDOW))
    assert summary.status == expected
    assert "The level of vibration is above 0.15" in " ".join(summary.notes)


@pytest.mark.parametrize(
    ("path", "factor"),
    [("tests/stored/bundle-1", 1.5), ("tests/stored/bundle-2", 1.5), ("examples/monitor/baseline", 2.5)],
)
def test_old_bundle_derives_its_upper_limit_from_its_levels(path, factor):
    manifest = open_bundle(ROOT / path).manifest
    limits = compute_healthy_limits(manifest.sensors, manifest.classes, manifest.healthy)
    expected = [factor * high for sensor in manifest.sensors for _, high in sensor.levels]
    assert [high for _, high in limits.levels] == pytest.approx(expected)


def test_flat_channel_has_no_limits():
    levels = (1.0, 2.0), (0.0, 0.0)
    limits = compute_healthy_limits(
        [CalibratedSensor("vibration", (), levels, healthy_levels=levels)], CLASSES, "healthy"
    )
    assert limits.levels == ((0.4, 5), (0, np.inf))


def make_dataset(*healthy_levels, classes=CLASSES):
    """Return a recording per list of window levels in `healthy_levels`, and a loud fault if `classes` has one."""
    labelled_levels = [("healthy", levels) for levels in healthy_levels] + [(name, [90] * 9) for name in classes[1:]]
    recordings = (
        Recording({"vibration": np.kron(levels, make_tone(label, level=1))[None]}, None, label, label)
        for label, levels in labelled_levels
    )
    return Dataset(tuple(recordings), classes, None)


@pytest.mark.parametrize(
    ("recordings", "expected"),
    [
        pytest.param([[0.7] + [1] * 98 + [1.8]], (0.7, 1.8), id="scatter"),
        pytest.param([[1] * 95 + [20] * 5], (1, 1), id="knocks"),
        pytest.param([[1] * 95 + [0.3, 0.2, 0.1, 0.05, 0.01]], (1, 1), id="run-down"),
        pytest.param([[1] * 70 + [0.01] * 30], (1, 1), id="long standstill"),
        pytest.param([[1] * 200, [0.05] * 10], (1, 1), id="recording of a standstill"),
        pytest.param([[1] * 20 + [0] * 80], (1, 1), id="dropout"),
        pytest.param([[1] * 400, [6] * 10, [0.2] * 10], (0.2, 6), id="short operating conditions"),
        pytest.param([[1], [5]], (1, 5), id="two windows"),
        pytest.param([[0] * 9], (0, 0), id="flat"),
    ],
)
def test_healthy_range_excludes_faults_and_outliers(recordings, expected):
    (healthy_range,) = calibrate_sensor(MODALITY, make_dataset(*recordings), WINDOW, "healthy").healthy_levels
    assert healthy_range == pytest.approx(expected)


@pytest.mark.parametrize(("classes", "expected_count"), [(CLASSES, 0), (CLASSES[:1], 1)])
def test_healthy_class_defaults_to_the_only_class(classes, expected_count):
    assert len(calibrate_sensor(MODALITY, make_dataset([1], classes=classes), WINDOW).healthy_levels) == expected_count


@pytest.mark.parametrize(("segment_count", "expected"), [(10, (1, 4)), (1, (1, 1))])
def test_unlabelled_segments_widen_the_range_unless_they_are_outliers(segment_count, expected):
    calibration, unlabelled = make_dataset([1] * 100), make_dataset(*[[4] * 4] * segment_count)
    sensor = calibrate_sensor(MODALITY, calibration, WINDOW, "healthy")
    (healthy_range,) = widen_healthy_levels(sensor, [calibration, unlabelled], WINDOW, "healthy").healthy_levels
    assert healthy_range == pytest.approx(expected)
