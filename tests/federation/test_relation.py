import math
import shutil
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

import edgediag
from edgediag import InputError
from edgediag.federation.aggregation import aggregate_knowledge
from edgediag.federation.calibration import Calibration
from edgediag.federation.fusion import KnowledgePool
from edgediag.federation.knowledge import KNOWLEDGE, Knowledge, describe_network, read_knowledge
from edgediag.importers.network import read_network
from edgediag.training.initialization import build_network
from edgediag.training.job import load_training_set
from edgediag.training.settings import TrainSettings
from tests import tones
from tests.cli.runner import run_cli
from tests.training.test_training import QUICK_SETTINGS, compute_accuracy

pytestmark = pytest.mark.usefixtures("each_model_captured_once")


@pytest.fixture(scope="module")
def sites_directory(tmp_path_factory):
    """A directory with three sites' recordings, teachers and knowledge files.

    Only north has the class `bar`. The others have one sensor each, and east has its microphone in column 0.
    """
    root = tmp_path_factory.mktemp("sites_directory")
    for seed, name in enumerate(("common", "north", "south", "east")):
        tones.write_dataset(root / name, seed)
    for name in ("south", "east"):
        shutil.rmtree(root / name / "bar")
    for file in root.glob("east/*/*.wav"):
        soundfile.write(file, soundfile.read(file)[0][:, 1], tones.RATE, subtype="FLOAT")
    (root / "flat").mkdir()
    for number, file in enumerate(sorted(root.glob("common/*/*.wav"), reverse=True)):
        shutil.copy(file, root / "flat" / f"{number}.wav")
    sites = {
        "north": ({}, "common", ()),
        "south": ({"modality": "vibration=0", "architecture": "resnet"}, "flat", ()),
        "east": ({"modality": "acoustic=0"}, "common", "acoustic=1"),
    }
    for name, (overrides, calibration_name, columns) in sites.items():
        path = edgediag.train(root / name, out=root / f"{name}.safetensors", width=8, **QUICK_SETTINGS | overrides).path
        model = edgediag.load_teacher(path)
        out = root / f"{name}.knowledge"
        edgediag.describe(model, root / name, root / calibration_name, out=out, calibration_modality=columns)
    return root


def build_pool(counts, soft_outputs, novelty=None):
    counts = torch.tensor(counts).float()
    soft_outputs = torch.tensor(soft_outputs).float()
    site_count, class_count = counts.shape
    novelty = torch.zeros(soft_outputs.shape[:2]) if novelty is None else torch.tensor(novelty)
    relations = torch.arange(site_count).float()[:, None, None, None].expand(-1, 2, class_count, class_count)
    return KnowledgePool(
        tuple("abcd"[:class_count]), counts, 1 / torch.log(math.e + counts), relations, soft_outputs, novelty
    )


@pytest.mark.parametrize("calibration_name", ["common", "flat"])
def test_teacher_learns_fault_that_only_one_site_has(sites_directory, tmp_path, calibration_name):
    files = sorted(sites_directory.glob("*.knowledge"))
    options = [
        "--calibration",
        sites_directory / calibration_name,
        "--out",
        tmp_path / "t",
        "--steps=80",
        "--width=8",
        "--json",
    ]
    report = run_cli("federate", "fuse", *files, *options).report
    assert report["labelled"] == (calibration_name == "common")
    assert report["setup"]["rare"] == ["bar"]
    assert report["windows"] == {"bar": 16, "healthy": 80, "inner": 80, "outer": 80}
    assert [class_weights.get("bar") for class_weights in report["weights"].values()] == [None, 1, None]
    network = read_network(tmp_path / "t")
    assert min(compute_accuracy(network, mode) for mode in network.spec.list_modes()) > 0.9


def test_site_continues_from_teacher_file_or_describes_user_model(sites_directory, tmp_path):
    options = [
        "--data",
        sites_directory / "south",
        "--out",
        tmp_path / "t",
        "--modality",
        "vibration=0",
        "--steps",
        5,
        "--json",
    ]
    report = run_cli("train", "--from", sites_directory / "north.safetensors", *options).report
    assert report["setup"]["classes"] == ["healthy", "inner", "outer"]
    assert report["fit"]["vibration"]["accuracy"] > 0.9
    paths = sites_directory / "south", sites_directory / "flat"
    knowledge = edgediag.describe(
        tones.get_trained_teacher(), *paths, out=tmp_path / "k", classes=tones.CLASSES, **tones.SETTINGS
    )
    assert knowledge.card.spec.classes == ("healthy", "inner", "outer")
    assert knowledge.counts.tolist() == [80] * 3
    with pytest.raises(InputError, match="would mislead"), pytest.warns(UserWarning, match="misses much"):
        edgediag.describe(
            tones.get_trained_teacher(), *paths, out=tmp_path / "x", classes=tones.CLASSES[::-1], **tones.SETTINGS
        )


def test_describe_ignores_training_settings_in_config_file(sites_directory, tmp_path):
    (config := tmp_path / "edgediag.toml").write_text('effort = "quick"\ndevice = "cuda"\nseed = 3\n')
    paths = ["--data", sites_directory / "south", "--calibration", sites_directory / "flat", "--out", tmp_path / "k"]
    assert (
        run_cli("federate", "describe", sites_directory / "south.safetensors", *paths, "--config", config).status == 0
    )
    assert (tmp_path / "k").read_bytes() == (sites_directory / "south.knowledge").read_bytes()


def test_knowledge_file_holds_only_what_inspect_shows(sites_directory):
    report = run_cli("inspect", sites_directory / "north.knowledge", "--json").report
    value_count = sum(np.size(value) for key, value in report.items() if key not in ("path", "bytes", "card"))
    assert value_count == 4096 * 4 + 32 + 256 * 4 + 256 + 2 * 4 * 4 + 3 * 4
    assert report["bytes"] < 4 * value_count
    assert str(sites_directory).encode() not in (sites_directory / "north.knowledge").read_bytes()


def test_server_draws_same_variations_as_each_site(sites_directory):
    """South read the set under other names and in another order, and east has its sensor in another column."""
    sites = read_knowledge(sorted(sites_directory.glob("*.knowledge")))
    varied = aggregate_knowledge(sites, sites_directory / "common", True, TrainSettings()).targets.varied
    for name, varied_targets in zip(("east", "north", "south"), varied, strict=True):
        network = read_network(sites_directory / f"{name}.safetensors")
        sensors = list(network.spec.channels)
        class_indices = list(map(tones.CLASSES.index, network.spec.classes))
        windows = np.stack([snippet.stacked(sensors)[:, 16:144] for snippet in varied_targets.windows.iter_snippets()])
        predictions = torch.tensor(class_indices)[network.make_classifier(sensors)(windows).argmax(1)]
        target_labels = varied_targets.targets.argmax(1)
        has_class = torch.isin(varied_targets.labels, torch.tensor(class_indices))
        assert (
            (target_labels == predictions)[has_class].float().mean()
            > 0.995
            > (target_labels == varied_targets.labels).float().mean()
        )
        assert target_labels[~has_class].equal(varied_targets.labels[~has_class])


def test_default_step_count_includes_varied_windows(sites_directory, tmp_path, monkeypatch):
    window_counts = []
    monkeypatch.setattr(TrainSettings, "get_step_count", lambda _, windows: window_counts.append(windows) or 1)
    with pytest.warns(UserWarning, match="misses much"):
        edgediag.fuse(
            sites_directory / "north.knowledge", sites_directory / "common", out=tmp_path / "t", width=2, progress=False
        )
    assert window_counts == [256 + 4096]


def test_outputs_for_different_variations_are_ignored_with_warning(sites_directory):
    north = next(iter(read_knowledge([sites_directory / "north.knowledge"]).values()))
    sites = {"north": replace(north, varied_check=north.varied_check.roll(1))}
    with pytest.warns(UserWarning, match="north drew different variations"):
        assert not aggregate_knowledge(sites, sites_directory / "common", True, TrainSettings()).targets.varied


def test_varied_outputs_are_limited_to_1_mb_with_many_classes(tmp_path):
    classes = [f"fault {number}" for number in range(150)]
    windows = np.random.default_rng(0).standard_normal((150, 1, 16), np.float32)
    dataset, spec = load_training_set((windows, classes), settings := TrainSettings(window=16, width=2), None)
    calibration = Calibration(dataset, True, 16, None)
    data = describe_network(build_network(spec, settings), dataset.recordings, calibration).to_bytes()
    assert 950_000 < len(data) <= 10**6
    sites = {"site": Knowledge.from_bytes(data, "site")}
    (varied,) = aggregate_knowledge(sites, dataset, True, TrainSettings()).targets.varied
    assert len(varied.targets) == len(sites["site"].varied_outputs) < len(varied.windows.sources)


def test_weights_and_relations_follow_eq_10_and_11():
    pool = build_pool([[5, 5, 0], [500, 50, 0], [0, 9, 9]], np.zeros((3, 1, 3)))
    weights = pool.compute_weights()
    first, second = (math.exp(1 / math.log(math.e + count)) for count in (5, 500))
    assert weights[:, 0].tolist() == pytest.approx([first / (first + second), second / (first + second), 0])
    assert weights[:, 2].tolist() == [0, 0, 1]
    fused = pool.fuse_relations(weights)
    pair_weights = (weights[:2, 0] * weights[:2, 1]).sqrt()
    assert fused.prototype[0, 1] == pytest.approx(float(pair_weights[1] / pair_weights.sum()))
    assert fused.sensitivity[1, 2] == 2
    assert fused.valid_mask[0].tolist() == [[True, True, False], [True, True, True], [False, True, True]]


@given(st.integers(1, 300), st.floats(0.55, 0.99), st.booleans())
def test_sites_without_class_cannot_outweigh_site_with_it(other_site_count, confidence, labelled):
    informed_output = [[(1 - confidence) / 2] * 2 + [confidence]]
    uninformed_output = [[0.999, 0.001, 0]]
    pool = build_pool(
        [[5, 5, 5]] + [[200, 200, 0]] * other_site_count, [informed_output] + [uninformed_output] * other_site_count
    )
    assert pool.compute_soft_targets(torch.tensor([2]) if labelled else None)[0, 2] == pytest.approx(
        confidence, abs=0.02
    )
    assert other_site_count < 2 or pool.average_soft_outputs(pool.counts.sum(1)).argmax() == 0


def test_conflicting_predictions_resolve_to_site_with_lower_novelty():
    soft_outputs = [[[0.05, 0.95, 0]] * 2, [[0.1, 0, 0.9]] * 2]
    pool = build_pool([[9, 9, 0], [9, 0, 9]], soft_outputs, [[0.01, 0.3], [0.3, 0.01]])
    assert pool.compute_soft_targets(None).argmax(1).tolist() == [1, 2]


def replace_spec(knowledge, **spec):
    card = knowledge.card
    return replace(knowledge, card=structs.replace(card, spec=structs.replace(card.spec, **spec)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda knowledge: knowledge.to_bytes()[:-1], "damaged"),
        (lambda knowledge: knowledge.to_bytes().replace(b"inner", b"innes"), "changed after"),
        (
            lambda knowledge: replace(knowledge, dispersion=knowledge.dispersion * math.nan).to_bytes(),
            "dispersion holds NaN",
        ),
        (lambda knowledge: replace(knowledge, counts=-knowledge.counts).to_bytes(), "counts holds"),
        (
            lambda knowledge: replace(knowledge, reliability=knowledge.reliability[:1]).to_bytes(),
            "reliability has the shape",
        ),
        (lambda knowledge: replace(knowledge, soft_outputs=knowledge.soft_outputs / 2).to_bytes(), "sum to 1"),
        (lambda knowledge: replace(knowledge, varied_outputs=knowledge.varied_outputs / 2).to_bytes(), "sum to 1"),
        (
            lambda knowledge: replace(knowledge, varied_outputs=knowledge.varied_outputs[0]).to_bytes(),
            "varied_outputs has the shape",
        ),
        (
            lambda knowledge: replace(knowledge, prototype_relations=knowledge.prototype_relations.triu()).to_bytes(),
            "not symmetric",
        ),
        (
            lambda knowledge: replace(
                knowledge, card=structs.replace(knowledge.card, calibration="0" * 63 + "1")
            ).to_bytes(),
            "another calib",
        ),
        (lambda knowledge: replace_spec(knowledge, window=64).to_bytes(), "the window 64"),
        (
            lambda knowledge: replace_spec(knowledge, classes=("Healthy", "inner", "outer")).to_bytes(),
            "Spell it one way",
        ),
        (lambda knowledge: replace(KNOWLEDGE, version=3).pack(knowledge.card, {}), "Upgrade edgediag"),
    ],
)
def test_invalid_knowledge_file_is_rejected_with_its_path(sites_directory, tmp_path, change, message):
    (tmp_path / "invalid").write_bytes(
        change(Knowledge.from_bytes((sites_directory / "south.knowledge").read_bytes(), ""))
    )
    files = sites_directory / "north.knowledge", sites_directory / "east.knowledge", tmp_path / "invalid"
    outcome = run_cli("federate", "fuse", *files, "--calibration", sites_directory / "common", "--out", tmp_path / "t")
    assert outcome.status == 2
    assert message in outcome.stderr
    assert str(tmp_path / "invalid") in outcome.stderr
    assert not (tmp_path / "t").exists()


def test_duplicate_sites_other_calibration_and_column_conflicts_are_rejected(sites_directory, tmp_path):
    def get_error_message(files, calibration_path=sites_directory / "common"):
        with pytest.raises(InputError) as caught:
            aggregate_knowledge(read_knowledge(files), calibration_path, True, TrainSettings())
        return str(caught.value)

    north = sites_directory / "north.knowledge"
    south = sites_directory / "south.knowledge"
    assert "north.knowledge is given twice" in get_error_message([north, south, north])
    assert "copy describes the same recordings" in get_error_message([north, shutil.copy(north, tmp_path / "copy")])
    assert "north.knowledge was made on another calibration set" in get_error_message(
        [north], sites_directory / "north"
    )
    assert "is not a knowledge file" in get_error_message([sites_directory / "north.safetensors"])
    east = edgediag.load_teacher(sites_directory / "east.safetensors")
    edgediag.describe(east, sites_directory / "east", sites_directory / "flat", out=tmp_path / "mixed")
    assert "mixed reads acoustic=0: two sensors" in get_error_message(
        [south, tmp_path / "mixed"], sites_directory / "flat"
    )


@pytest.mark.parametrize("use_labels", [True, False])
def test_class_missing_from_calibration_set_raises(sites_directory, tmp_path, use_labels):
    calibration_path = shutil.copytree(
        sites_directory / "common", tmp_path / "common", ignore=shutil.ignore_patterns("bar")
    )
    edgediag.describe(
        edgediag.load_teacher(sites_directory / "north.safetensors"),
        sites_directory / "north",
        calibration_path,
        out=tmp_path / "k",
    )
    sites = read_knowledge([tmp_path / "k"])
    with pytest.raises(InputError, match=r" bar, so the teacher could not learn"):
        aggregate_knowledge(sites, calibration_path, use_labels, TrainSettings())


@pytest.mark.parametrize("calibration_name", ["common", "flat"])
def test_excluding_class_drops_its_windows(sites_directory, calibration_name):
    sites = read_knowledge([sites_directory / "north.knowledge"])
    targets = aggregate_knowledge(
        sites, sites_directory / calibration_name, True, TrainSettings(classes=("outer", "bar"))
    ).targets
    assert targets.labels.bincount().tolist() == [80, 16]
    assert targets.targets.argmax(1).equal(targets.labels)
    assert targets.relations.prototype[0, 1] == pytest.approx(
        float(next(iter(sites.values())).prototype_relations[3, 0])
    )
