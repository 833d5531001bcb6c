"""Tests of `Machine`, its clips and the journal, with samples queued directly and no source thread."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from edgediag.datasets.dataset import load_dataset, load_optionally_labelled_dataset
from edgediag.monitor.clips import ClipStore, encode_clip
from edgediag.monitor.config import AlarmsConfig, MachineConfig
from edgediag.monitor.events import StateChange, Summary
from edgediag.monitor.journal import Journal
from edgediag.monitor.json_lines import JsonLinesOutput
from edgediag.monitor.machine import Machine
from edgediag.monitor.sample_queue import Chunk, SampleQueue
from edgediag.monitor.setup import SetupFactory
from edgediag.readers.reading import read_recordings
from edgediag.spec.errors import InputError
from edgediag.spec.modalities import parse_modalities
from edgediag.spec.sensors import CalibratedSensor
from tests.monitor.harness import make_frames
from tests.tiny_bundle import RATE, VIBRATION, WINDOW, add_healthy_levels, write_tiny_bundle


def make_setup(bundle, rate=RATE, **settings):
    raw = {"stdin": True, "format": "float32", "channels": 2, "sample_rate": rate, "on_delay": 0.32, "off_delay": 0.64}
    return SetupFactory().create_setup("pump/7", MachineConfig(bundle=str(bundle), **raw | settings))


class MachineHarness:
    """A `Machine` that runs a tiny bundle, with the events and notices that it has emitted."""

    def __init__(self, directory, rate=RATE, alarms=None, edit=None, **settings):
        self.rate, self.events, self.notices = rate, [], []
        self.clips = ClipStore(directory, alarms or AlarmsConfig(before=0.5, after=0.5))
        setup = make_setup(write_tiny_bundle(directory / "bundle", edit, familiar_radius=0.2).path, rate, **settings)
        self.machine = Machine(
            setup, SampleQueue(lambda: None), self.clips, None, self.events.append, self.notices.append
        )

    def feed(self, samples, chunk_length=1000):
        for offset in range(0, len(samples), chunk_length):
            channels = samples[offset : offset + chunk_length].T
            self.machine.sample_queue.put(Chunk({"vibration": channels[:1], "acoustic": channels[1:]}, self.rate))
            self.machine.process_queue()

    def run_conditions(self, *conditions, seconds=1.28, gain=1, **options):
        """Feed `seconds` of each of `conditions`, and return the result of `finish`."""
        self.feed(
            np.float32(gain) * np.concatenate([make_frames(condition, seconds, self.rate) for condition in conditions]),
            **options,
        )
        return self.finish()

    def finish(self):
        """Finish the machine, and return (fault class or state, seconds of signal) for each state change."""
        self.machine.finish()
        self.clips.close()
        self.changes = [event for event in self.events if isinstance(event, StateChange)]
        self.summaries = [event for event in self.events if isinstance(event, Summary)]
        return [(event.fault or event.state, event.signal_seconds) for event in self.changes]


@pytest.mark.parametrize(("chunk_length", "backend"), [(97, "cpu"), (50_000, "cpu"), (1000, "onnxruntime")])
def test_states_change_on_time_for_any_chunk_length(tmp_path, chunk_length, backend):
    harness = MachineHarness(tmp_path, interval=1.28, backend=backend)
    assert harness.run_conditions(
        "healthy", "bearing", "noise", "dead microphone", "stopped", "healthy", chunk_length=chunk_length
    ) == [
        *(("healthy", 0.32), ("bearing", 1.6), ("unfamiliar", 2.88)),
        *(("sensor fault", 4.48), ("stopped", 5.44), ("healthy", 6.72)),
    ]
    assert "unlike the calibration set" in harness.changes[2].reason
    assert "acoustic is dead" in harness.changes[3].reason
    shares = [
        (summary.shares["bearing"], summary.unfamiliar, summary.dead["acoustic"], summary.stopped)
        for summary in harness.summaries
    ]
    assert shares == [(0, 0, 0, 0), *map(tuple, np.eye(4)), (0, 0, 0, 0)]
    first = harness.summaries[0]
    assert (first.windows, first.seconds, first.channels[0].rms, first.channels[0].kurtosis) == (40, 1.28, 0.07, 1.5)
    assert first.novelty < 1 < harness.summaries[2].novelty


@pytest.mark.parametrize("value", [0, 0.7, np.nan])
def test_constant_or_nan_input_is_sensor_fault_not_stopped(tmp_path, value):
    harness = MachineHarness(tmp_path)
    harness.feed(np.full((RATE, 2), value, np.float32))
    assert harness.finish() == [("sensor fault", 0.32)]
    assert harness.summaries[0].no_signal == 1


def test_hundredfold_vibration_leaves_healthy_and_names_the_level(tmp_path):
    harness, samples = MachineHarness(tmp_path, edit=add_healthy_levels), make_frames("healthy", 1.28)
    harness.feed(np.concatenate([samples, samples * np.float32([100, 1])]))
    assert harness.finish() == [("healthy", 0.32), ("unfamiliar", 1.6)]
    assert "The level of vibration is above 0.25" in harness.changes[1].reason


def test_standstill_is_stopped_with_healthy_levels(tmp_path):
    harness = MachineHarness(tmp_path, edit=add_healthy_levels)
    assert harness.run_conditions("healthy", gain=0.02) == [("stopped", 0.32)]


def test_low_level_impacts_are_not_stopped(tmp_path):
    harness, samples = MachineHarness(tmp_path), 0.04 * make_frames("noise", 1)
    samples[::100] = 8 * samples[1::100].std(0)
    harness.feed(samples)
    assert harness.finish() == [("unfamiliar", 0.32)]


def test_stopped_below_applies_to_named_sensor_in_its_units(tmp_path):
    harness = MachineHarness(tmp_path, units={"vibration": "10 g"}, stopped_below={"vibration": 0.4})
    assert harness.run_conditions("healthy", gain=[0.5, 1]) == [("stopped", 0.32)]
    assert (harness.summaries[0].channels[0].rms, harness.summaries[0].channels[0].unit) == (0.35, "g")


def test_windows_do_not_span_gaps(tmp_path):
    harness = MachineHarness(tmp_path)
    for _ in range(6):
        harness.feed(make_frames("healthy", 1.5 * WINDOW / RATE))
        harness.machine.sample_queue.put(None)
    harness.finish()
    assert harness.summaries[0].windows == 6


@pytest.mark.parametrize("rate", [RATE, 11_025])
@pytest.mark.parametrize("cut", [100, 3000, 3333])
def test_replace_bundle_loses_no_window(tmp_path, rate, cut):
    harness, samples = MachineHarness(tmp_path, rate), make_frames("bearing", 1.29, rate)
    harness.feed(samples[:cut])
    renamed = write_tiny_bundle(tmp_path / "new", classes=("healthy", "inner", "rotor"), familiar_radius=0.2)
    harness.machine.replace_bundle(make_setup(renamed.path, rate))
    harness.feed(samples[cut:])
    assert harness.finish()[-1][0] == "inner"
    (summary,) = harness.summaries
    assert (summary.windows, summary.seconds) == (40, 1.29)
    assert sum(summary.shares.values()) == pytest.approx(1)
    with pytest.raises(InputError, match="needs a restart"):
        harness.machine.replace_bundle(
            make_setup(write_tiny_bundle(tmp_path / "other", sensors=[VIBRATION]).path, rate)
        )


def test_alarm_clips_load_as_dataset_in_calibration_units(tmp_path):
    MachineHarness(tmp_path, scale=2).run_conditions("healthy", "bearing", "healthy", "noise", gain=0.5)
    modalities = parse_modalities(["vibration=0", "acoustic=1"])
    dataset = load_dataset(tmp_path / "alarms/pump%2F7", modalities, window=WINDOW)
    assert dataset.classes == ("bearing", "unfamiliar")
    assert dataset.rate == RATE
    assert np.array_equal(
        dataset.recordings[0].stacked(["vibration", "acoustic"]).T, make_frames("bearing", 0.32 + 0.5)
    )
    unlabelled, _ = load_optionally_labelled_dataset(
        tmp_path / "alarms/pump%2F7", modalities, None, RATE, use_labels=False
    )
    assert len(unlabelled.recordings) == 2
    (lead_up,) = read_recordings(min((tmp_path / "lead-ups/pump%2F7").iterdir()), modalities)
    assert np.array_equal(lead_up.signals["acoustic"][0], make_frames("healthy", 1.28)[-RATE // 2 :, 1])


def test_clip_ends_when_condition_ends(tmp_path):
    MachineHarness(tmp_path).run_conditions("bearing", "rotor", "healthy", seconds=0.512)
    dataset = load_dataset(tmp_path / "alarms/pump%2F7", parse_modalities([]), window=WINDOW)
    assert dataset.classes == ("bearing", "rotor")
    assert all(
        np.array_equal(recording.signals["vibration"].T, make_frames(recording.label, 0.512))
        for recording in dataset.recordings
    )


@pytest.mark.parametrize(
    ("specs", "names"),
    [
        (["vibration=3,1", "acoustic=0"], ()),
        (["vibration=x,y", "acoustic=mic"], ()),
        (["vibration=*_DE_time", "acoustic=*mic"], ()),
        (["vibration=Accel*", "acoustic=mic"], ("Accel X (g)", "Accel Y (g)")),
        (["vibration", "acoustic"], ()),
    ],
)
def test_clip_is_readable_with_calibration_modalities(tmp_path, specs, names):
    signals = dict(
        zip(
            ("vibration", "acoustic"),
            np.split(np.float32(np.random.default_rng(0).normal(size=(3, 500))), [2]),
            strict=True,
        )
    )
    modalities = parse_modalities(specs)
    sensors = [
        CalibratedSensor(
            modality.name,
            modality.columns,
            ((1, 1),) * len(signals[modality.name]),
            names * (modality.name == "vibration"),
        )
        for modality in modalities
    ]
    suffix, content = encode_clip(Chunk(signals, RATE), sensors)
    (tmp_path / f"clip{suffix}").write_bytes(content)
    (recording,) = read_recordings(tmp_path / f"clip{suffix}", modalities)
    assert recording.rate == RATE
    assert all(np.array_equal(recording.signals[name], signals[name]) for name in signals)


def test_size_limit_evicts_only_oldest_clips_of_largest_machine(tmp_path):
    store, notices = ClipStore(tmp_path, AlarmsConfig(max_megabytes=0.0035)), []
    (user_file := tmp_path / "alarms/fan/rotor/mine.wav").parent.mkdir(parents=True)
    user_file.write_bytes(bytes(9000))
    for number, (machine, size) in enumerate([("pump", 1000), *[("fan", 1000)] * 5, ("fan", 4000)]):
        encode = partial(lambda size: (".wav", bytes(size)), size)
        store.save(("alarms", machine, "rotor"), f"20270101T00000{number}.000Z-{number}", encode, notices.append)
    store.close()
    assert sorted(file.stem[-1] for file in tmp_path.rglob("2027*")) == ["0", "4", "5"]
    assert user_file.exists()
    assert notices == ["An alarm's samples are not saved, since they alone exceed alarms.max_megabytes."]


def make_change(state):
    return StateChange(machine="pump", state=state, fault=None, previous=None, reason=None, signal_seconds=0)


def test_state_changes_stay_pending_while_output_is_unwritable(tmp_path):
    notices, file = [], tmp_path / "log/events.jsonl"
    journal = Journal(tmp_path, ["file"], notices.append)
    output = JsonLinesOutput("file", file, journal, notices.append)
    with pytest.raises(InputError, match="another monitor is using it"):
        Journal(tmp_path, [], notices.append)
    shutil.rmtree(file.parent)
    for event in map(make_change, ("healthy", "stopped")):
        journal.append(event)
        output.send(event)
        output.flush()
    journal.close()
    assert "State changes wait" in notices[0]

    journal = Journal(tmp_path, ["file"], notices.append)
    output = JsonLinesOutput("file", file, journal, notices.append)
    file.write_text('{"cut sh')
    output.flush()
    assert [line[-13:] for line in file.read_text().splitlines()] == ['{"cut sh', '"sequence":1}', '"sequence":2}']
    assert not journal.pending["file"]
    assert journal.states["pump"].state == "stopped"


def test_version_1_journal_loads_all_tables(tmp_path):
    shutil.copyfile(Path(__file__).parents[1] / "stored/journal-1.sqlite", tmp_path / "journal.sqlite")
    journal = Journal(tmp_path, ["mqtt"], print)
    assert [change.state for change in journal.pending["mqtt"]] == ["stopped"]
    assert journal.states["pump"].sequence == 2
    assert journal.get_processed_files("pump") == {"/logger/1.wav": (44, 1)}
