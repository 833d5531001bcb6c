"""Choosing, building, caching and calling the native backend. tests/compiler checks its arithmetic."""

import gc
import inspect
import os
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edgediag import Diagnoser, InputError
from edgediag.backends.native import toolchain
from edgediag.backends.native.backend import NativeBackend
from tests.cli.runner import run_cli
from tests.tiny_bundle import VIBRATION, WINDOW, make_sensor_tones, make_tone, make_tone_model, write_tiny_bundle

pytestmark = pytest.mark.filterwarnings("ignore::edgediag.runtime.diagnoser.UnitsWarning")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return write_tiny_bundle(tmp_path_factory.mktemp("native") / "edge", sensors=[VIBRATION]).path


@pytest.fixture(scope="module")
def backend_pair(tmp_path_factory):
    path = write_tiny_bundle(tmp_path_factory.mktemp("pair") / "edge", familiar_radius=0.2).path
    return Diagnoser(path, "native"), Diagnoser(path, "onnxruntime")


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEDIAG_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "native"


def test_cpu_selects_native_unless_int8_is_requested(bundle):
    assert [Diagnoser(bundle, precision=precision).backend for precision in (None, "fp32", "int8")] == [
        "native",
        "native",
        "onnxruntime",
    ]
    with pytest.raises(InputError, match="no guarded int8 file for the native backend"):
        Diagnoser(bundle, "native", precision="int8")


def test_native_needs_warm_cache_without_compiler(bundle, cold_cache, monkeypatch, recwarn, no_child_processes):
    with monkeypatch.context() as patch:
        patch.setenv("CC", "no-such-compiler")
        diagnoser = Diagnoser(bundle)
        assert (diagnoser.backend, "needs a C compiler" in diagnoser.backend_reason) == ("onnxruntime", True)
        report = run_cli("profile", bundle, "--runs", 2, "--json").report
        assert (report["backend"], "needs a C compiler" in report["backend_reason"]) == ("onnxruntime", True)
        with pytest.raises(InputError, match="needs a C compiler"):
            Diagnoser(bundle, "native")
    Diagnoser(bundle)
    monkeypatch.setenv("CC", "no-such-compiler")
    assert Diagnoser(bundle).backend == "native"
    assert not recwarn


def test_compiler_failure_warns_and_falls_back(bundle, cold_cache, monkeypatch):
    monkeypatch.setattr(toolchain, "FLAGS", ("--no-such-option",))
    with pytest.warns(UserWarning, match="(?s)native backend failed.*no-such-option"):
        assert Diagnoser(bundle).predict(vibration=make_tone("rotor")).label == "rotor"


def test_unsupported_operator_is_named(tmp_path):
    def insert_ceil_node(_, files):
        model = onnx.load_from_string(files["vibration.fp32.onnx"])
        model.graph.node[0].input[1] = "rounded"
        model.graph.node.insert(0, onnx.helper.make_node("Ceil", ["ones"], ["rounded"]))
        files["vibration.fp32.onnx"] = model.SerializeToString()

    path = write_tiny_bundle(tmp_path / "edge", insert_ceil_node, sensors=[VIBRATION]).path
    diagnoser = Diagnoser(path)
    assert (diagnoser.backend, "no kernel for Ceil" in diagnoser.backend_reason) == ("onnxruntime", True)
    outcome = run_cli("infer", path, "-", "--backend", "native")
    assert outcome.status == 2
    assert "no kernel for Ceil. Use --backend onnxruntime" in outcome.stderr


def test_concurrent_builds_share_cache_and_corrupt_entries_are_rebuilt(cold_cache):
    window = make_tone("rotor")[None, None]
    with ThreadPoolExecutor(2) as pool:
        assert [
            backend.compute_logits(window).argmax() for backend in pool.map(NativeBackend, [make_tone_model(1)] * 2)
        ] == [2, 2]
    (library,), (weights,) = (list(cold_cache.glob(pattern)) for pattern in ("*.so", "*.weights"))
    for file in (weights, library):
        original = file.read_bytes()
        file.unlink()  # the library is in use
        file.write_bytes(original[:999])
        assert NativeBackend(make_tone_model(1)).compute_logits(window).argmax() == 2
        assert file.read_bytes() == original


def test_unwritable_cache_warns(bundle, monkeypatch):
    monkeypatch.setenv("EDGEDIAG_CACHE", str(bundle / "manifest.json"))
    with pytest.warns(UserWarning, match="Set EDGEDIAG_CACHE"):
        diagnoser = Diagnoser(bundle)
    assert (diagnoser.backend, diagnoser.predict(vibration=make_tone("rotor")).label) == ("native", "rotor")


@given(
    value=st.sampled_from([np.nan, np.inf, -np.inf, 3e38, -1e30, 1e19, 1e13, 1e9, 1e3, 1e-30, 0.0]),
    corruption=st.sampled_from(["one sample", "gain", "offset"]),
    corrupted=st.sets(st.sampled_from(["vibration", "acoustic"]), min_size=1),
)
def test_backends_agree_on_extreme_samples(backend_pair, value, corruption, corrupted):
    sensors = make_sensor_tones("rotor")
    with np.errstate(all="ignore"):
        for name in corrupted:
            samples = sensors[name]
            variants = {"gain": samples * value, "offset": samples + value, "one sample": np.r_[samples[1:], value]}
            sensors[name] = variants[corruption].astype(np.float32)
    for call in ("predict", "diagnose"):
        native, reference = (getattr(diagnoser, call)(**sensors) for diagnoser in backend_pair)
        fields = "status", "label", "mode", "dead", "clipped"
        assert [getattr(native, field) for field in fields] == [getattr(reference, field) for field in fields]


@pytest.mark.parametrize("dtype", [np.int16, np.int32])
@pytest.mark.parametrize("stride", [1, 2, 3])
def test_backends_scale_integers_equally(backend_pair, dtype, stride):
    integers = {
        name: np.rint(samples * float(np.iinfo(dtype).max)).astype(dtype)
        for name, samples in make_sensor_tones("rotor").items()
    }
    native, reference = (
        diagnoser.predict(**{name: np.repeat(samples, stride)[::stride] for name, samples in integers.items()})
        for diagnoser in backend_pair
    )
    assert (native.label, native.notes, native.novelty) == ("rotor", (), pytest.approx(reference.novelty, abs=1e-3))
    np.testing.assert_allclose(native.probabilities, reference.probabilities, rtol=1e-3)


def test_predict_has_python_signature_and_leaks_no_memory(backend_pair):
    native, sensors = backend_pair[0], make_sensor_tones("rotor")
    assert list(inspect.signature(native.predict).parameters) == ["sensors"]
    with pytest.raises(TypeError):
        native.predict(sensors["vibration"])
    uninterned = {"".join(name): samples for name, samples in sensors.items()}  # not the interned strings
    calls = (
        sensors,
        uninterned,
        {"vibration": np.ones(WINDOW)},
        sensors | {"acoustic": make_sensor_tones("healthy")["acoustic"]},
    )
    assert [native.predict(**keywords).status for keywords in calls] == [
        "diagnosed",
        "diagnosed",
        "no signal",
        "unfamiliar",
    ]
    gc.collect()
    before = sys.getallocatedblocks(), sys.getrefcount(sensors["vibration"])
    for keywords in calls * 500:
        native.predict(**keywords)
    gc.collect()
    after = sys.getallocatedblocks(), sys.getrefcount(sensors["vibration"])
    assert after[0] < before[0] + 300
    assert after[1] == before[1]


def test_diagnoser_lives_exactly_as_long_as_its_predict(bundle):
    diagnoser = Diagnoser(bundle)
    predict, reference = diagnoser.predict, weakref.ref(diagnoser)
    del diagnoser
    gc.collect()
    assert predict(vibration=make_tone("rotor")).label == "rotor"
    del predict
    gc.collect()
    assert reference() is None


def test_subclass_can_override_predict(bundle):
    class Labelling(Diagnoser):
        def predict(self, **sensors):
            return super().predict(**sensors).label

    assert Labelling(bundle).predict(vibration=make_tone("rotor")) == "rotor"


SANITIZER_SCRIPT = """
import sys, numpy as np
from edgediag import Diagnoser
diagnoser = Diagnoser(sys.argv[1], "native", scale=1)
signal = np.sin(np.arange(3001) * 2 * np.pi * 24 / 256) / 10
unaligned = np.frombuffer(b"x" + signal.astype("f").tobytes(), "f", offset=1)
for view in (signal, signal.astype("f"), signal.astype("f")[::-1], np.repeat(signal, 2).astype("f")[::2], unaligned):
    assert diagnoser.predict(vibration=view[-256:]).label == "rotor"
    assert diagnoser.diagnose(vibration=view, hop=61).label == "rotor"
"""


def test_entry_points_pass_sanitizers(bundle, cold_cache):
    library = shutil.which("gcc") and subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    if not library or not library.startswith("/"):
        pytest.skip("GCC's address sanitizer is not installed")
    compiler = "gcc -fsanitize=address,undefined -fno-sanitize-recover=all"
    settings = {"CC": compiler, "LD_PRELOAD": library, "ASAN_OPTIONS": "detect_leaks=0"}
    subprocess.run([sys.executable, "-c", SANITIZER_SCRIPT, bundle], env=os.environ | settings, check=True)


FORK_SCRIPT = """
import gc, os, sys, numpy as np
from edgediag import Diagnoser
diagnoser = Diagnoser(sys.argv[1], "onnxruntime", threads=2)
if not os.fork():
    assert diagnoser.predict(vibration=np.sin(np.arange(256)) / 10).label
    del diagnoser
    gc.collect()
else:
    print(os.wait()[1])
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system does not fork")
def test_forked_child_can_use_and_delete_multithreaded_session(tmp_path):
    command = [sys.executable, "-c", FORK_SCRIPT, write_tiny_bundle(tmp_path / "edge").path]
    assert subprocess.check_output(command, text=True, timeout=60) == "0\n"
