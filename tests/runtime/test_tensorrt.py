"""The GPU backends against stand-ins. Tests that need a GPU are in tests/gpu, or a real builder in tests/export."""

import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from edgediag import Diagnoser, InputError
from edgediag.backends.registry import TENSORRT
from edgediag.spec.errors import DeviceError
from tests.cli.runner import make_frames, run_cli, write_wav
from tests.stand_ins.cuda import Status
from tests.stand_ins.tensorrt import CONTEXT_BYTES
from tests.tiny_bundle import (
    CLASSES,
    VIBRATION,
    WINDOW,
    convert_for_gpu,
    make_sensor_tones,
    make_tone,
    make_tone_model,
    write_tiny_bundle,
)

pytestmark = pytest.mark.filterwarnings("ignore:Building TensorRT")


@pytest.fixture
def bundle(tmp_path):
    return write_tiny_bundle(tmp_path / "edge", convert_for_gpu, sensors=[VIBRATION]).path


@pytest.mark.parametrize("version", ["10.0.1", "10.3.0", "10.16.2", "11.1.0"])
def test_each_version_matches_cpu_diagnosis(version, gpu_machine, tmp_path):
    machine = gpu_machine(version)
    path = write_tiny_bundle(tmp_path / "edge").path
    on_gpu, on_cpu = Diagnoser(path, "tensorrt"), Diagnoser(path)
    for sensors in (*map(make_sensor_tones, CLASSES), make_sensor_tones("rotor") | {"acoustic": np.zeros(WINDOW)}):
        actual, expected = on_gpu.predict(**sensors), on_cpu.predict(**sensors)
        assert (actual.label, actual.mode) == (expected.label, expected.mode)
        np.testing.assert_allclose(actual.probabilities, expected.probabilities, rtol=1e-3)
    assert on_gpu.students["acoustic"].file.precision == "fp32"  # this bundle's INT8 file is for the CPU
    facts = on_gpu.students["acoustic"].backend.get_engine_info()
    assert facts.context_bytes == CONTEXT_BYTES  # read from an attribute whose name depends on the version
    assert facts.cuda_graph
    assert facts.gpu.compute_capability == f"{machine.cuda.major}.{machine.cuda.minor}"


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize(("version", "is_strongly_typed"), [("10.3.0", False), ("10.12.0", True), ("11.1.0", True)])
def test_only_weakly_typed_versions_set_precision_flag_and_constrain_preprocessing(
    version, is_strongly_typed, precision, gpu_machine, bundle
):
    machine = gpu_machine(version)
    assert Diagnoser(bundle, "tensorrt", precision=precision).predict(vibration=make_tone("rotor")).label == "rotor"
    ((network, flags),) = machine.trt.builds
    expects_flag = not is_strongly_typed and precision != "fp32"
    assert network.strongly_typed == is_strongly_typed
    assert flags == ({precision.upper(), "OBEY_PRECISION_CONSTRAINTS"} if expects_flag else set())
    is_constrained = [layer.precision == layer.output_type == "float32" for layer in network.layers]
    nodes = onnx.load_from_string(network.model).graph.node
    in_fp32 = [precision == "fp16" and ".fp16" not in " ".join([*node.input, *node.output]) for node in nodes]
    preprocessing = [node.name.startswith("preprocessing") for node in nodes]
    assert is_constrained == [
        expects_flag and (first or second) for first, second in zip(in_fp32, preprocessing, strict=True)
    ]
    assert any(is_constrained) == expects_flag


def test_each_backend_selects_file_of_its_target_family(gpu_machine, bundle):
    gpu_machine()
    precisions = [Diagnoser(bundle, name).students["vibration"].file.precision for name in ("cpu", "tensorrt")]
    assert precisions == ["fp32", "fp16"]
    with pytest.raises(InputError, match="no guarded int8 file for the onnxruntime backend"):
        Diagnoser(bundle, precision="int8")


def test_threads_share_engine_and_resources_are_released(gpu_machine, bundle):
    machine = gpu_machine()
    diagnoser = Diagnoser(bundle, "tensorrt")

    def collect_labels(diagnoser, class_name):
        return {diagnoser.predict(vibration=make_tone(class_name)).label for _ in range(99)}

    with ThreadPoolExecutor(3) as pool:
        label_sets = pool.map(collect_labels, [diagnoser] * len(CLASSES), CLASSES)
    assert list(label_sets) == [{label} for label in CLASSES]
    assert machine.cuda.allocations
    del diagnoser
    gc.collect()
    assert not machine.cuda.allocations


def corrupt_engine(machine, cache, board):
    next(cache.glob("*.engine")).write_bytes(b"10.3.0\n" + make_tone_model(1, gain=-10))


@pytest.mark.parametrize(
    ("change", "entry_count"),
    [
        (lambda machine, *_: setattr(machine.trt, "__version__", "10.3.1"), 1),
        (lambda machine, *_: setattr(machine.cuda, "driver", 13000), 1),
        (lambda _, __, board: board({"etc/nv_tegra_release": "# R36 (release), REVISION: 5.0"}), 1),
        (corrupt_engine, 1),
        (lambda _, cache, __: next(cache.glob("*.json")).unlink(), 1),
        (lambda machine, *_: setattr(machine.cuda, "uuid", b"2" * 16), 2),
        (lambda _, __, board: board({"etc/machine-id": "another"}), 2),
    ],
)
def test_cached_engine_is_reused_until_dependency_changes(change, entry_count, gpu_machine, engine_cache, board):
    machine = gpu_machine()

    def load_and_count_builds():
        TENSORRT.create_loader(1)(make_tone_model(1))
        return len(machine.trt.builds)

    assert [load_and_count_builds(), load_and_count_builds()] == [1, 1]
    change(machine, engine_cache, board)
    assert [load_and_count_builds(), load_and_count_builds()] == [2, 2]
    assert len(list(engine_cache.glob("*.engine"))) == entry_count


def test_renamed_engine_of_other_gpu_is_not_loaded(gpu_machine, board):
    machine = gpu_machine()
    local_path = TENSORRT.create_loader(1)(make_tone_model(1)).cache_entry.path
    machine.cuda.uuid = b"2" * 16
    foreign_path = TENSORRT.create_loader(1)(make_tone_model(1)).cache_entry.path
    for suffix in (".engine", ".json"):
        foreign_path.with_suffix(suffix).replace(local_path.with_suffix(suffix))
    machine.cuda.uuid = b"1" * 16
    TENSORRT.create_loader(1)(make_tone_model(1))
    assert len(machine.trt.builds) == 3


def test_unwritable_cache_warns(gpu_machine, bundle, monkeypatch):
    gpu_machine()
    monkeypatch.setenv("EDGEDIAG_CACHE", str(bundle / "manifest.json"))
    with pytest.warns(UserWarning, match="Set EDGEDIAG_CACHE"):
        assert Diagnoser(bundle, "tensorrt").predict(vibration=make_tone("rotor")).label == "rotor"
    assert "could not be kept" in run_cli("export", bundle).stderr


def test_parser_error_is_reported(gpu_machine):
    gpu_machine()
    with pytest.raises(InputError, match="cannot build the model: UNSUPPORTED_NODE"):
        TENSORRT.create_loader(1)(make_tone_model(1).replace(b'"\x03Mul', b'"\x03Det'))


@pytest.mark.parametrize("missing", ["tensorrt", "cuda.bindings.runtime", "driver"])
@pytest.mark.parametrize("command", [["export", "--format"], ["profile", "--backend"], ["infer", "-", "--backend"]])
def test_unavailable_backend_exits_with_status_2_and_install_hint(missing, command, gpu_machine, bundle, monkeypatch):
    machine = gpu_machine()
    if missing == "driver":
        machine.cuda.status = Status.cudaErrorInsufficientDriver
    else:
        monkeypatch.setitem(sys.modules, missing, None)
    outcome = run_cli(command[0], bundle, *command[1:], "tensorrt")
    assert (outcome.status, outcome.stdout) == (2, "")
    assert "pip install './device[tensorrt-cu12]'" in outcome.stderr
    assert missing in outcome.stderr.lower()


def test_tensorrt_8_is_rejected(gpu_machine, bundle):
    gpu_machine("8.6.2")
    with pytest.raises(InputError, match="too old"):
        Diagnoser(bundle, "tensorrt")


def test_gpu_failure_is_not_attributed_to_recording(gpu_machine, bundle, tmp_path, monkeypatch):
    machine, original_init = gpu_machine(), Diagnoser.__init__

    def open_and_fail(*arguments, **options):
        original_init(*arguments, **options)
        failing.append(True)

    failing, launch = [], machine.cuda.cudaGraphLaunch
    machine.cuda.cudaGraphLaunch = lambda *arguments: (
        (Status.cudaErrorCaptureFailed,) if failing else launch(*arguments)
    )
    monkeypatch.setattr(Diagnoser, "__init__", open_and_fail)
    files = [write_wav(tmp_path / name, make_frames("rotor")[:, :1]) for name in ("a.wav", "b.wav")]
    outcome = run_cli("infer", bundle, *files, "--backend", "tensorrt")
    assert (outcome.status, outcome.stderr.count("cudaGraphLaunch failed")) == (1, 1)
    assert ".wav" not in outcome.stderr
    failing.clear()
    with pytest.raises(DeviceError, match="cudaGraphLaunch"):
        Diagnoser(bundle, "tensorrt").predict(vibration=make_tone("rotor"))
