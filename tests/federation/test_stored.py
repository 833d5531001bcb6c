"""Tests of the files that the first release with each format wrote. Those files are never regenerated."""

from pathlib import Path

import numpy as np

import edgediag
from edgediag.federation.aggregation import aggregate_knowledge
from edgediag.federation.knowledge import read_knowledge
from edgediag.importers.network import read_network
from edgediag.storage.migrations.knowledge import migrate_round_settings
from edgediag.training.settings import TrainSettings
from tests import tones
from tests.training.test_training import compute_accuracy

STORED = Path(__file__).parents[1] / "stored"


def test_teacher_format_1_loads_with_spec_and_weights():
    network = read_network(STORED / "teacher-1.safetensors")
    spec = network.spec
    assert (spec.classes, spec.rare, spec.window, spec.sample_rate) == (tones.CLASSES, ("bar",), 128, 8000)
    assert [sensor.as_modality for sensor in spec.sensors] == [
        "vibration=0",
        "acoustic=1",
    ]
    assert spec.normalize == "zscore"
    assert min(compute_accuracy(network, mode) for mode in spec.list_modes()) > 0.95


def test_knowledge_format_1_aligns_with_calibration_set():
    sites = read_knowledge([STORED / "site-1.knowledge"])
    aggregation = aggregate_knowledge(sites, STORED / "calibration-1.npz", False, TrainSettings())
    targets = aggregation.targets
    assert [aggregation.spec.classes[label] for label in targets.labels] == [window.label for window in targets.windows]
    assert aggregation.spec.rare == ("bar",)
    assert next(iter(sites.values())).counts.tolist() == [16, 80, 80, 80]


def test_knowledge_format_1_loads_with_zero_varied_windows():
    (knowledge,) = read_knowledge([STORED / "site-1.knowledge"]).values()
    assert knowledge.varied_outputs.shape == (0, len(tones.CLASSES))
    assert knowledge.varied_check.shape == (0,)


def test_round_migration_fills_only_settings_that_the_saved_round_lacks():
    assert migrate_round_settings({"seed": 0}, {"seed": 1, "new_setting": 2}) == {"seed": 0, "new_setting": 2}


def test_knowledge_format_2_aligns_with_variations_and_fuses_with_format_1(tmp_path):
    files = [STORED / "site-1.knowledge", STORED / "site-2.knowledge"]
    calibration = STORED / "calibration-1.npz"
    (varied,) = aggregate_knowledge(read_knowledge(files), calibration, True, TrainSettings()).targets.varied
    windows = np.stack(
        [window.stacked(["vibration", "acoustic"])[:, 16:144] for window in varied.windows.iter_snippets()]
    )
    logits = read_network(STORED / "teacher-1.safetensors").make_classifier(["vibration", "acoustic"])(windows)
    assert np.mean(logits.argmax(1) == varied.targets.argmax(1).numpy()) > 0.995
    fused = edgediag.fuse(files, calibration, out=tmp_path / "t", steps=60, width=8, progress=False)
    assert compute_accuracy(read_network(fused.path)) > 0.9
