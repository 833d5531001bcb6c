"""These tests need a GPU, and are skipped without one. `make test-gpu` runs this directory."""

import pytest

from edgediag import Diagnoser
from tests.cli.runner import run_cli, write_dataset
from tests.gpu.hardware import require_backend
from tests.tiny_bundle import CLASSES, convert_for_gpu, make_sensor_tones, write_tiny_bundle


def test_tensorrt_bundle_runs_and_passes_guards(tmp_path):
    require_backend(backend := "tensorrt")
    bundle, data = write_tiny_bundle(tmp_path / "edge", convert_for_gpu).path, write_dataset(tmp_path / "data")
    diagnoser = Diagnoser(bundle, backend)
    assert tuple(diagnoser.predict(**make_sensor_tones(label)).label for label in CLASSES) == CLASSES
    report = run_cli("profile", bundle, "--backend", backend, "--target", "cpu", "--data", data, "--runs", 50, "--json")
    measured = report.report["modes"]["vibration"]
    assert (report.status, measured["precision"], measured["guards"][0]["passed"]) == (0, "fp16", True)
    assert measured["engine"]["cuda_graph"]
    assert measured["gpu_time_ms"]["p50"] > 0


@pytest.mark.parametrize(("device", "backend"), [("cuda", "cpu"), ("cpu", "tensorrt"), ("cpu", "cuda")])
def test_compress_and_run_every_precision(device, backend, tmp_path):
    torch = pytest.importorskip("torch")
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("PyTorch sees no GPU")
    require_backend(backend)
    from edgediag.backends.registry import resolve_backend_name
    from edgediag.runtime.models import get_compatible_files
    from tests import tones

    torch.save(tones.get_trained_teacher().state_dict(), tmp_path / "net.pth")
    outcome = run_cli(
        *("compress", tmp_path / "net.pth", "--model", tones.SOURCE, "--window", tones.WINDOW, "--normalize", "zscore"),
        *("--modality", "vibration=0", "--modality", "acoustic=1", "--effort", "quick", "--out", tmp_path / "edge"),
        *("--calibration", tones.write_dataset(tmp_path / "data", 0), "--device", device, "--target", "desktop-gpu"),
    )
    assert outcome.status == 0, outcome.stderr
    assert device == "cpu" or torch.cuda.max_memory_allocated() > 100_000  # more than probing the device allocates
    manifest = Diagnoser(tmp_path / "edge").manifest
    assert all(mode.size.macs < mode.teacher_size.macs for mode in manifest.modes.values())
    for precision in get_compatible_files(manifest, "vibration", resolve_backend_name(backend)[-1]):
        options = "--backend", backend, "--precision", precision, "--json"
        scores = run_cli(
            "evaluate", tmp_path / "edge", "--data", tones.write_dataset(tmp_path / precision, 1), *options
        )
        assert min(mode["accuracy"] for mode in scores.report["modes"].values()) >= 0.97
