"""A bundle on the cuda backend, without torch: on a GPU if there is one, and always in Triton's interpreter."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from edgediag import Diagnoser
from tests.cli.runner import run_cli
from tests.tiny_bundle import CLASSES, WINDOW, make_sensor_tones, write_tiny_bundle


def test_diagnoser_labels_each_class_concurrently_and_drops_dead_sensor(uses_real_gpu, tmp_path):
    diagnoser = Diagnoser(write_tiny_bundle(tmp_path / "edge", left_out=["acoustic"]).path, "cuda")
    labels = CLASSES * (300 if uses_real_gpu else 1)
    with ThreadPoolExecutor(3) as pool:
        assert tuple(pool.map(lambda label: diagnoser.predict(**make_sensor_tones(label)).label, labels)) == labels
    result = diagnoser.predict(**make_sensor_tones("rotor") | {"acoustic": np.full(WINDOW, 0.7, np.float32)})
    assert (result.label, result.mode) == ("rotor", "vibration")


def test_profile_times_student_and_teacher(uses_real_gpu, tmp_path, request, monkeypatch):
    if not uses_real_gpu:
        request.getfixturevalue("no_child_processes")
        monkeypatch.setattr("edgediag.profiling.job.find_meters", lambda _: None)
    bundle = write_tiny_bundle(tmp_path / "edge", left_out=("vibration", "acoustic")).path
    options = "--warmup", 0, "--runs", 1, "--json"
    (mode_profile,) = run_cli("profile", bundle, "--backend", "cuda", *options).report["modes"].values()
    for model in (mode_profile, mode_profile["teacher"]):
        assert model["latency_ms"]["p50"] > 0
        assert model["gpu_time_ms"]["p50"] > 0
        assert (model["engine"]["launches"], model["engine"]["cuda_graph"]) == (1, True)
