import re
from pathlib import Path

import numpy as np
import pytest
import soundfile

import edgediag
from edgediag import InputError
from edgediag.federation.partitioning import Partitioner
from edgediag.federation.scenario import read_scenario
from tests import tones
from tests.cli.runner import run_cli
from tests.speedups import patch_max_varied_windows

pytestmark = pytest.mark.usefixtures("each_model_captured_once")
EXAMPLES = sorted((Path(__file__).parents[2] / "examples" / "scenarios").glob("*.toml"))
COMMON = (
    'data = "tones"\nwindow = 128\nmodality = ["vibration=0", "acoustic=1"]\nwidth = 8\nbatch_size = 32\nseeds = 1\n'
)
RELATION = f"""{COMMON}steps = 50
fuse_steps = 50
rounds = 4
sites = [
    {{ span = [0, 0.3], windows = {{ "*" = 20, bar = 5 }}, snr_db = 10 }},
    {{ span = [0.3, 0.5], without = ["bar"], sensors = ["vibration"], architecture = "resnet" }},
    {{ span = [0.5, 0.7], without = ["bar"], sensors = ["acoustic"], name = "[b]mic" }},
]
calibration = {{ span = [0.7, 0.8], windows = 4, labelled = false }}
test = {{ span = [0.8, 1] }}
"""
BLOCKWISE = f"""{COMMON}federation = "blockwise"
rounds = 12
local_steps = 2
share = 0.25
idle_memory = 100
sites = [{{ span = [0, 0.8], count = 8, memory_budget = [103.8, 105.2] }}]
test = {{ span = [0.8, 1] }}
"""


@pytest.fixture
def scenario(tmp_path):
    def write(text):
        (tmp_path / "s.toml").write_text(text)
        return tmp_path / "s.toml"

    tones.write_dataset(tmp_path / "tones", 0)
    return write


def test_relation_method_recalls_fault_that_only_one_site_has(scenario):
    report = run_cli("federate", "simulate", scenario(RELATION), "--ablations", "--json").report
    methods = report["methods"]
    assert report["rare"] == ["bar"]
    assert "calibration" not in methods
    assert "no_prototypes" in methods
    assert methods["relation"]["accuracy"] > 0.9
    assert methods["relation"]["rare_recall"] > 0.8
    assert methods["[b]mic alone"]["rare_recall"] == 0
    assert {"distillation", "no_variations"} <= methods.keys()
    varied_output_bytes = 4096 * (4 + 3 + 3) * 2  # the variations, in FP16, for each class of each site
    assert (
        varied_output_bytes
        < methods["relation"]["bytes_sent"]
        < 1.1 * varied_output_bytes
        < methods["fedavg"]["bytes_sent"] / 3
    )


def test_every_baseline_gets_rare_class_margin(scenario, monkeypatch):
    monkeypatch.setattr("edgediag.federation.global_teacher.RARE_MARGIN", 1e4)
    patch_max_varied_windows(monkeypatch)
    text = "local_steps = 1\n" + re.sub(r"steps = \d+", "steps = 2", RELATION).replace("false", "true")
    method_names = ["fedavg", "distillation", "calibration", "calibration_plain"]
    methods = edgediag.simulate(scenario(text), methods=method_names, progress=False).methods
    assert [(summary.rare_recall, summary.accuracy < 0.1) for summary in methods.values()] == [(1, True)] * 4


def test_site_with_fewer_sensors_selects_its_per_channel_normalization(scenario, monkeypatch):
    patch_max_varied_windows(monkeypatch)
    text = 'normalize = "global:mean=0,std=0.008/0.009"\n' + re.sub(r"\bsteps = \d+", "steps = 2", RELATION)
    assert "[b]mic alone" in edgediag.simulate(scenario(text), methods=["sites"], progress=False).methods


def test_scalefl_uses_all_sites_and_exclusive_only_those_with_enough_memory(scenario):
    methods = run_cli("federate", "simulate", scenario(BLOCKWISE), "--json").report["methods"]
    facts = methods["scalefl"]["facts"]
    assert methods["scalefl"]["sites"] == 8 > facts["sites_that_fit_the_whole"] == methods["exclusive"]["sites"]
    assert facts["blocks"] > 1
    assert methods["allsmall"]["facts"]["width"] < 8
    assert methods["scalefl"]["bytes_sent"] < methods["fedavg"]["bytes_sent"]
    refused = run_cli("federate", "simulate", scenario(BLOCKWISE.replace("103.8", "90")))
    assert refused.status == 2
    assert "smallest that can is 104 MB" in refused.stderr


@pytest.mark.parametrize("text", [RELATION.replace(", snr_db = 10", ""), BLOCKWISE])
@pytest.mark.parametrize("seed", range(3))
def test_no_two_parties_share_a_sample(scenario, tmp_path, text, seed):
    for number, file in enumerate(tmp_path.glob("tones/*/*.wav")):
        sample_ids = 20_000 * number + np.arange(soundfile.info(file).frames, dtype=np.float32)
        soundfile.write(file, np.stack([sample_ids, sample_ids], 1), tones.RATE, subtype="FLOAT")
    partition = Partitioner(read_scenario(scenario(text))).partition(seed)
    parties = [site.recordings for site in partition.sites] + [partition.test.recordings]
    parties += [partition.calibration.windows] if partition.calibration else []
    samples = [
        {sample for recording in recordings for sample in next(iter(recording.signals.values()))[0].tolist()}
        for recordings in parties
    ]
    assert all(samples)
    assert len(set().union(*samples)) == sum(map(len, samples))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[0.3, 0.5]", "[0.2, 0.5]", "site 1 and site 2 share samples"),
        ("[0.7, 0.8]", "[0.7, 0.71]", "Widen the span"),
        ('["bar"]', '["baz"]', "names baz"),
        ('["acoustic"]', '["current"]', "names current"),
        ("steps", "stepz", "stepz"),
        ("calibration =", "# ", "has no .calibration"),
        ("snr_db = 10", "memory_budget = 500", "blockwise"),
    ],
)
def test_invalid_scenario_error_names_problem(scenario, old, new, message):
    with pytest.raises(InputError, match=message):
        Partitioner(read_scenario(scenario(RELATION.replace(old, new)))).partition(0)


def test_scenario_keys_accept_alternative_spellings(scenario):
    expected = read_scenario(scenario(RELATION))
    variant = RELATION.replace("sites", "Sites").replace("snr_db", "SNR-dB").replace('["bar"]', '"bar"')
    assert read_scenario(scenario(variant.replace("resnet", "ResNet"))) == expected


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_example_scenarios_can_be_partitioned(shared, path):
    data_directory = shared / read_scenario(path).data.rpartition("shared/")[2]
    partition = Partitioner(read_scenario(path, data_directory)).partition(0)
    untested = set(partition.spec.classes) - {recording.label for recording in partition.test.recordings}
    assert len(partition.sites) >= 2
    assert untested == ({"Normal"} if path.stem == "loads" else set())
