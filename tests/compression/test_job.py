import copy
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch

import edgediag
from edgediag import Diagnoser, GuardError, InputError
from edgediag.augmentation.variations import Variations
from edgediag.compression import distillation, recipes
from edgediag.compression.mode_selection import NOT_REQUESTED
from edgediag.compression.settings import Settings
from edgediag.export.c_files import measure_footprints
from edgediag.firmware.host import HostBuild
from edgediag.firmware.model import load_firmware
from edgediag.importers.capture import capture_trainable
from edgediag.importers.checkpoint import load_model
from edgediag.storage.details import read_details
from tests import tones
from tests.agreement import assert_close

pytestmark = pytest.mark.usefixtures("each_model_captured_once")
TWO_MODES = ["vibration+acoustic", "acoustic"]


@pytest.fixture(autouse=True)
def reduced_effort(monkeypatch):
    monkeypatch.setattr(Settings, "effort_factor", 0.05)


@pytest.fixture(scope="module")
def calibration(tmp_path_factory):
    return tones.write_dataset(tmp_path_factory.mktemp("calibration"), seed=0)


@pytest.fixture
def compress(calibration, tmp_path):
    def run_compress(model=None, data=calibration, out="bundle", **settings):
        model = model or tones.get_trained_teacher()
        return edgediag.compress(model, data, out=tmp_path / out, progress=False, **tones.SETTINGS | settings)

    return run_compress


def measure_accuracy(diagnoser, sensors, mute_acoustic=False):
    windows, labels = tones.make_labelled_windows(200, seed=7, mute_acoustic=mute_acoustic)
    rows = {"vibration": 0, "acoustic": 1}
    results = [diagnoser.predict(**{name: window[rows[name]] for name in sensors}) for window in windows]
    assert {result.mode for result in results} == {"+".join(sensors)}
    return np.mean([result.label == tones.CLASSES[label] for result, label in zip(results, labels, strict=True)])


def test_module_compresses_to_smaller_accurate_student_in_every_mode(compress, calibration, tmp_path, monkeypatch):
    monkeypatch.setattr("edgediag.importers.teacher.capture_trainable", capture_trainable)
    model = copy.deepcopy(tones.get_trained_teacher()).train()
    original_state, random_state, threads = (
        copy.deepcopy(model.state_dict()),
        torch.get_rng_state(),
        torch.get_num_threads(),
    )
    rows = [f"{calibration / name / 'take.wav'},{name},{'cold' if name < 'i' else 'warm'}" for name in tones.CLASSES]
    (tmp_path / "labels.csv").write_text("\n".join(["file,label,condition", *rows]))
    bundle = compress(model, tmp_path / "labels.csv")
    assert model.training
    assert all(torch.equal(value, original_state[key]) for key, value in model.state_dict().items())
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.get_num_threads() == threads

    manifest, diagnoser = bundle.manifest, Diagnoser(bundle.path)
    assert list(manifest.modes) == ["vibration+acoustic", "vibration", "acoustic"]
    assert (manifest.rare, manifest.healthy, manifest.verdict) == (("bar",), "healthy", "passed on thin evidence")
    for mode in manifest.modes.values():
        assert mode.size.macs < mode.teacher_size.macs / 2
        assert measure_accuracy(diagnoser, mode.sensors) >= 0.98

    windows, _ = tones.make_labelled_windows(4, seed=3)
    backend = diagnoser.students["vibration+acoustic"].backend
    assert_close(edgediag.load_student(bundle.path)(torch.from_numpy(windows)), backend.compute_logits(windows))
    for row in (0, 1):  # the two-sensor student depends on each sensor
        shuffled = windows.copy()
        shuffled[:, row] = np.roll(windows[:, row], 1, axis=0)
        assert np.abs(backend.compute_logits(shuffled) - backend.compute_logits(windows)).max() > 0.5
    novelty = read_details(bundle).modes["vibration+acoustic"].novelty
    assert all(rate <= novelty.allowed[name] for name, rate in novelty.turned_away.items())
    assert {name for name, rate in novelty.disturbed.items() if rate > 0.9} >= {"white noise", "swapped sensors"}
    assert "Swapped sensors" in (bundle.path / "report.html").read_text("utf-8")
    details = read_details(bundle).modes["acoustic"]
    windows_per_class = np.sum(details.confusion, 1)
    assert [condition.windows for condition in details.conditions.values()] == [
        windows_per_class[:2].sum(),
        windows_per_class[2:].sum(),
    ]
    assert '<th class="name">warm<td>' in (bundle.path / "report.html").read_text("utf-8")
    assert not any(str(tmp_path.parent).encode() in file.read_bytes() for file in bundle.path.rglob("*.*"))


def test_student_depends_on_seed_and_not_on_other_selected_modes(compress):
    full_bundle = compress(out="full", seed=1)
    partial_bundle, other_seed_bundle = (compress(out=f"{seed}", seed=seed, modes="acoustic") for seed in (1, 2))
    for path in ("acoustic.safetensors", "acoustic.fp32.onnx", "acoustic.novelty.npz"):
        assert partial_bundle.read(path) == full_bundle.read(path)
    assert other_seed_bundle.read("acoustic.safetensors") != full_bundle.read("acoustic.safetensors")
    assert read_details(partial_bundle).teacher_relations == read_details(full_bundle).teacher_relations
    assert list(partial_bundle.manifest.modes) == ["acoustic"]
    assert partial_bundle.manifest.left_out == dict.fromkeys(["vibration+acoustic", "vibration"], NOT_REQUESTED)


@pytest.mark.parametrize("modes", [[], "", ["sound"], ["vibration", "vibration+sound"], ["acoustic+acoustic"], [""]])
def test_invalid_modes_are_refused_with_choices_before_reading_recordings(modes, compress, tmp_path):
    with pytest.raises(InputError, match=r"^`modes` .* Choose from vibration\+acoustic, vibration, acoustic"):
        compress(data=tmp_path / "missing", modes=modes)


def test_requested_mode_that_cannot_separate_classes_raises_guard_error(compress, tmp_path):
    data = tones.make_labelled_windows(400, seed=0, mute_acoustic=True)
    with pytest.raises(GuardError, match=r"requested mode acoustic cannot be built, .* do not tell the classes apart"):
        compress(tones.get_trained_teacher(mute_acoustic=True), data, classes=tones.CLASSES, modes=["acoustic"])
    assert not (tmp_path / "bundle").exists()


def corrupt_students(monkeypatch, mode, label):
    """Make every trained student of `mode` unable to predict the class `label`."""
    train_student = recipes.prune_and_train_student

    def train_corrupted_student(context, *args, **options):
        graph = train_student(context, *args, **options)
        if context.mode != mode:
            return graph
        output_layer = graph.by_name[graph.output]
        return graph.replace_nodes([output_layer.with_args(bias=output_layer["bias"] - 1000 * torch.eye(4)[label])])

    monkeypatch.setattr(recipes, "prune_and_train_student", train_corrupted_student)


def test_mode_keeps_teacher_when_students_miss_rare_class(compress, monkeypatch):
    corrupt_students(monkeypatch, "vibration+acoustic", label=0)
    with pytest.warns(UserWarning, match=r"vibration\+acoustic no faster student passed"):
        bundle = compress(modes=TWO_MODES)
    modes = bundle.manifest.modes
    assert modes["vibration+acoustic"].size == modes["vibration+acoustic"].teacher_size
    assert modes["acoustic"].size.macs < modes["acoustic"].teacher_size.macs

    details = read_details(bundle)
    teacher_mode, student_mode = details.modes["vibration+acoustic"], details.modes["acoustic"]
    assert teacher_mode.chosen is None
    assert teacher_mode.relations == details.teacher_relations != student_mode.relations
    assert {(trial.tightest_guard.passed, trial.recall["bar"]) for trial in teacher_mode.candidates} == {(False, 0)}
    assert student_mode.candidates[student_mode.chosen].size == modes["acoustic"].size
    assert np.trace(student_mode.confusion) > 0.98 * np.sum(student_mode.confusion)
    assert "so the bundle holds the teacher itself" in (bundle.path / "report.html").read_text("utf-8")


def test_failed_mode_under_budget_raises_guard_error_with_nearest_result(compress, monkeypatch, tmp_path):
    corrupt_students(monkeypatch, "acoustic", label=0)
    with pytest.raises(GuardError, match=r"(?s)In mode acoustic.*nearest has .* fails on bar recall \(0.0%"):
        compress(max_params=2500, modes=TWO_MODES)
    assert not (tmp_path / "bundle").exists()


def test_budget_is_met_or_raises_guard_error(compress):
    assert all(mode.size.parameters <= 900 for mode in compress(max_params=900).manifest.modes.values())
    with pytest.raises(GuardError, match="still too large"):
        compress(out="other", max_latency=1e-5)


@pytest.mark.parametrize("max_params", [None, 100_000])
def test_mode_that_cannot_separate_classes_is_left_out(max_params, compress):
    windows, labels = tones.make_labelled_windows(400, seed=0, mute_acoustic=True)
    bundle = compress(
        tones.get_trained_teacher(mute_acoustic=True), (windows, labels), classes=tones.CLASSES, max_params=max_params
    )
    assert list(bundle.manifest.left_out) == ["acoustic"]
    diagnoser = Diagnoser(bundle.path)
    result = diagnoser.predict(acoustic=windows[0, 1])
    assert result.label is None
    assert "do not tell the classes apart" in result.reason
    assert measure_accuracy(diagnoser, ["vibration"], mute_acoustic=True) >= 0.98


def test_paper_recipe_only_removes_channels(compress, tmp_path, monkeypatch):
    monkeypatch.setattr(Settings, "effort_factor", 0.25)  # its tuning needs more than 10 steps to learn varied windows
    validation = tones.write_dataset(tmp_path / "validation", seed=1)
    manifest = compress(recipe="paper", validation=validation, modes=TWO_MODES).manifest
    widths = manifest.modes["vibration+acoustic"].channels
    assert manifest.held_out == "validation"
    assert widths.pop("fc") == (4, 4)
    assert len(widths) == 4
    assert all(0 < student_width < teacher_width for student_width, teacher_width in widths.values())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"classes": "healthy,bar,inner,outer"}, "classes='bar,healthy,inner,outer'"),
        ({"normalize": "none"}, "normalize='zscore'"),
        ({"normalize": "fft+log"}, "normalize='zscore'"),
        ({"modality": ["acoustic=1", "vibration=0"]}, "`modality` options in the order vibration, acoustic"),
        ({"modality": []}, "name each with `modality`"),
        ({"classes": "bar,healthy,inner,outer,cage"}, "no recording of cage"),
        ({"effort": "max"}, "quick, normal or thorough"),
        ({"max_recall_drop": -1}, "`max_recall_drop=-1` is not valid"),
        ({"normalize": None}, "`normalize` is needed"),
        ({"device": "tpu"}, "device='tpu'"),
        ({"target": "toaster"}, "No target 'toaster'"),
    ],
)
def test_invalid_settings_are_reported_before_training(settings, message, compress, monkeypatch, tmp_path):
    monkeypatch.delattr(recipes, "train_student")
    with pytest.raises(InputError, match=message):
        compress(**settings)
    assert not (tmp_path / "bundle").exists()


def test_untrained_teacher_is_rejected(compress):
    torch.manual_seed(0)
    with pytest.raises(InputError, match=r"(?s)scores only .* trained weights"):
        compress(tones.ToneNet())


def test_validation_set_overlapping_calibration_set_is_rejected(compress, calibration):
    with pytest.raises(InputError, match="repeats samples"):
        compress(validation=calibration)


def test_int8_is_selected_only_where_measured_faster(compress, monkeypatch):
    from edgediag.compression.candidate import Evaluator

    def measure_fake_latencies(self, models):
        return [0.5 if b"QuantizeLinear" in model and self.rows == [0] else 1.0 for model in models]

    monkeypatch.setattr(Evaluator, "measure_onnxruntime_latencies", measure_fake_latencies)
    monkeypatch.setattr("edgediag.compression.mode_export.MIN_MACS_FOR_VARIANTS", 0)
    bundle = compress(modes=["vibration", "Acoustic+vibration"])
    precisions = {name: [file.precision for file in mode.files] for name, mode in bundle.manifest.modes.items()}
    assert precisions == {"vibration+acoustic": ["fp32"], "vibration": ["int8", "fp32"]}
    diagnoser = Diagnoser(bundle.path, "onnxruntime")
    assert diagnoser.students["vibration"].file.precision == "int8"
    assert measure_accuracy(diagnoser, ["vibration"]) >= 0.98


def make_teacher_without_class(label):
    model = copy.deepcopy(tones.get_trained_teacher())
    model.fc.bias.data[label] -= 1000
    return model


@pytest.mark.parametrize("label", [0, 1])
def test_teacher_missing_a_class_is_rejected_with_all_recalls(label, compress):
    with pytest.raises(
        InputError, match=rf"under 50% of {tones.CLASSES[label]},.*{tones.CLASSES[label]} 0%.*outer 100%"
    ):
        compress(make_teacher_without_class(label))


def test_teacher_missing_a_class_only_in_validation_set_is_rejected(compress):
    windows, labels = tones.make_labelled_windows(80, seed=5)
    windows[labels == 0] = tones.make_labelled_windows(80, seed=6)[0][labels == 2]
    with pytest.raises(InputError, match="On the held-out windows, the teacher finds under 20% of bar"):
        compress(validation=(windows, labels), classes=tones.CLASSES)


def test_class_order_reaching_min_accuracy_is_suggested_without_halving_errors(compress):
    windows, labels = tones.make_labelled_windows(800, seed=5)
    # Swap 60% of the labels between the first two classes, and 10% between the last two.
    bucket = np.arange(800) // 4 % 10
    labels = np.where(
        (labels < 2) & (bucket < 6), 1 - labels, np.where((labels >= 2) & (bucket < 1), 5 - labels, labels)
    )
    with pytest.raises(InputError, match=r"scores only 6\d%.*It scores 7\d% with the class order"):
        compress(data=(windows, labels), classes=tones.CLASSES)


def test_student_overfitted_to_calibration_set_fails_varied_window_guard(shared, tmp_path, monkeypatch):
    monkeypatch.setattr(Settings, "effort_factor", 0.15)
    monkeypatch.setattr(distillation, "WIDE_VARIATIONS", Variations())
    monkeypatch.setattr(recipes, "SEARCH_SPACE", recipes.SEARCH_SPACE[:1])
    tasks, settings = shared / "tasks", {"window": 2048, "normalize": "zscore", "progress": False}
    model = load_model(tasks / "weights/four_loads.pth", f"{tasks}/teachers.py:WideKernelNet", ())
    with pytest.warns(UserWarning, match="no faster student passed"):
        bundle = edgediag.compress(model, tasks / "loads/calibration", out=tmp_path / "bundle", **settings)
    (student,) = read_details(bundle).modes["vibration"].candidates
    assert student.accuracy > 0.98
    assert student.tightest_guard.subset == "varied"
    assert student.tightest_guard.margin < -0.1


def test_unlabelled_recordings_are_labelled_by_the_teacher_and_guarded(compress, tmp_path):
    rng = np.random.default_rng(3)
    (tmp_path / "plant").mkdir()
    for name, labels in {"monday": (1, 2), "tuesday": (3, 1)}.items():
        samples = np.concatenate([tones.synthesize_signal(label, 40 * tones.WINDOW, rng) for label in labels], 1)
        soundfile.write(tmp_path / "plant" / f"{name}.wav", samples.T, tones.RATE, subtype="FLOAT")
    stopped = 0.01 * tones.synthesize_signal(0, 40 * tones.WINDOW, rng)
    soundfile.write(tmp_path / "plant/sunday.wav", stopped.T, tones.RATE, subtype="FLOAT")
    with pytest.warns(UserWarning, match="Parts of the unlabelled recordings are left out"):
        bundle = compress(unlabelled=tmp_path / "plant", modes=TWO_MODES)
    for mode in bundle.manifest.modes.values():
        guards = [guard for guard in mode.files[0].evidence.wider_guards if guard.subset == "unlabelled"]
        assert [guard.label for guard in guards] == [None, "healthy", "inner"]  # the ends of the two recordings
    page = (bundle.path / "report.html").read_text("utf-8")
    assert "Guards on unlabelled windows" in page
    assert "Guards on varied windows" in page
    assert "bar: the end of take.wav" in page


def test_unlabelled_set_duplicating_labelled_set_is_rejected(compress, calibration):
    with pytest.raises(InputError, match="that the labelled sets do not hold"):
        compress(unlabelled=calibration)


def test_microcontroller_target_gets_guarded_int16_within_memory_budgets(compress, tmp_path):
    profile_text = (Path(__file__).parents[2] / "profiles/cortex-m4.toml").read_text()
    (target := tmp_path / "board.toml").write_text(profile_text.replace("flash_kib = 256", "flash_kib = 24"))
    bundle = compress(modes=["vibration+acoustic"], target=target)
    (mode,), firmware = bundle.manifest.modes.values(), load_firmware(bundle)
    assert [(file.precision, file.evidence.verdict != "failed") for file in mode.files] == [
        ("fp32", True),
        ("int16", True),
    ]
    assert firmware.precision == "int16"
    assert measure_footprints(firmware, "cortex-m4")[0].popitem()[1].flash <= 24 * 1024
    windows, labels = tones.make_labelled_windows(200, seed=7)
    assert np.mean(HostBuild(firmware).run(0, np.asarray(windows))["label"] == np.asarray(labels)) >= 0.97
    assert measure_accuracy(Diagnoser(bundle.path), mode.sensors) >= 0.97

    target.write_text(profile_text.replace("ram_kib = 64", "ram_kib = 1"))
    with pytest.raises(GuardError, match="KiB of RAM, where the budget is 1"):
        compress(modes=["vibration+acoustic"], target=target, out="smaller")
