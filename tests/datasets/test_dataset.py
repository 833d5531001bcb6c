import runpy
import sys
from pathlib import Path

import numpy as np
import openpyxl
import pytest
import scipy.io

from edgediag.datasets.dataset import load_dataset
from edgediag.spec.errors import InputError
from edgediag.spec.modalities import parse_modalities
from tests.readers.savers import DEFAULT_MODALITIES, TWO_MODALITIES, format_rows, make_noise, save_wav

TABLE = "file,label,rate,machine\nnpy/a.npy,worn,8000,pump 1\nnpy/b.npy,healthy,8000,pump 2\n"


@pytest.fixture
def directory(tmp_path):
    for seed, name in enumerate(["worn/a.wav", "worn/day 2/b.wav", "healthy/a.wav"]):
        save_wav(tmp_path / name, make_noise(seed, 800, 2), 8_000)
    return tmp_path


def load_table(directory, content, modalities=DEFAULT_MODALITIES, **options):
    (directory / "npy").mkdir(exist_ok=True)
    for seed, name in enumerate("ab"):
        np.save(directory / "npy" / name, make_noise(seed, 800))
    (directory / "labels.csv").write_bytes(content.encode())
    return load_dataset(directory / "labels.csv", modalities, window=100, **options)


def test_class_directories_load_as_labelled_recordings(directory):
    dataset = load_dataset(directory, TWO_MODALITIES, window=100)
    assert (dataset.classes, dataset.rate) == (("healthy", "worn"), 8_000)
    assert [recording.label for recording in dataset.recordings] == ["healthy", "worn", "worn"]
    np.testing.assert_array_equal(dataset.recordings[0].signals["acoustic"], make_noise(2, 800, 2)[1:])
    reloaded = load_dataset(
        dataset, TWO_MODALITIES[1:], window=100, classes=["worn", "bent", "healthy"], model_rate=4_000
    )
    assert (reloaded.classes, reloaded.channels) == (("worn", "bent", "healthy"), {"acoustic": 1})
    assert reloaded.recordings[0].length == 400


@pytest.mark.parametrize(
    ("name", "samples", "rate", "cause"),
    [
        ("worn/z.wav", make_noise(0, 99, 2), 8_000, r"Shorter.*z\.wav \(99 samples"),
        ("worn/z.wav", np.full((2, 800), np.nan), 8_000, r"z\.wav has 800 NaN"),
        ("worn/z.wav", make_noise(0, 800, 3), 8_000, r"z\.wav has 3 vibration channels"),
        ("worn/z.wav", make_noise(0, 800, 2), 16_000, r"mixed.*8000 Hz.*16000 Hz.*z\.wav"),
        ("bent/z.wav", make_noise(0, 800, 2), 8_000, "bent, which are not among"),
        ("z.wav", make_noise(0, 800, 2), 8_000, r"z\.wav has no label"),
    ],
)
def test_invalid_recording_is_named_in_error(directory, name, samples, rate, cause):
    save_wav(directory / name, samples, rate)
    with pytest.raises(InputError, match=cause):
        load_dataset(directory, DEFAULT_MODALITIES, window=100, classes=["healthy", "worn"])


@pytest.mark.parametrize("option", ["sample_rate", "model_rate"])
def test_mixed_rates_are_resampled_to_requested_rate(directory, option):
    save_wav(directory / "worn/z.wav", make_noise(9, 1_600, 2), 16_000)
    dataset = load_dataset(directory, DEFAULT_MODALITIES, window=100, **{option: 8_000})
    assert {(recording.rate, recording.length) for recording in dataset.recordings} == {(8_000, 800)}


def test_sample_rate_is_rejected_when_it_contradicts_files(directory):
    with pytest.raises(InputError, match="recorded rate is 8000 Hz"):
        load_dataset(directory, DEFAULT_MODALITIES, window=100, sample_rate=12_000)


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-16", "cp1252", "xlsx"])
def test_table_preserves_non_ascii_text_and_file_names_starting_with_hash(tmp_path, saved_as):
    lines = [["# Prüfstand 7"], ["file", "label"], ["#1.wav", "Außenring"], ["# spare"], ["é.wav", "défaut"]]
    for name in ("#1.wav", "é.wav"):
        save_wav(tmp_path / name, make_noise(0, 200))
    if saved_as == "xlsx":
        workbook = openpyxl.Workbook()
        for line in lines:
            workbook.active.append(line)
        workbook.save(table := tmp_path / "labels.xlsx")
    else:
        (table := tmp_path / "labels.csv").write_text("\n".join(map(";".join, lines)), saved_as)
    assert load_dataset(table, DEFAULT_MODALITIES, window=100).classes == ("Außenring", "défaut")


def test_columns_selected_by_index_are_matched_by_name_in_later_files(tmp_path):
    for label, content in {
        "a": "time,DE,FE\n" + format_rows("{t},1,2"),
        "b": "time,FE,DE\n" + format_rows("{t},2,1"),
    }.items():
        (tmp_path / label).mkdir()
        (tmp_path / label / "take.csv").write_text(content)
    dataset = load_dataset(tmp_path, parse_modalities(["vibration=0"]), window=100)
    assert [recording.signals["vibration"].mean() for recording in dataset.recordings] == [1, 1]


def test_cwru_healthy_recordings_default_to_48_khz(tmp_path):
    for label, number, length in [("normal", 97, 4_000), ("inner", 105, 1_000)]:
        (tmp_path / label).mkdir()
        scipy.io.savemat(tmp_path / label / f"{number}.mat", {f"X{number:03}_DE_time": make_noise(number, length).T})
    with pytest.raises(InputError, match=r"105\.mat does not record its sample rate"):
        load_dataset(tmp_path, DEFAULT_MODALITIES, window=100)
    with pytest.warns(UserWarning, match="X097_DE_time is read at the stated 12000 Hz"):
        stated = load_dataset(tmp_path, DEFAULT_MODALITIES, window=100, sample_rate=12_000)
    assert [recording.length for recording in stated.recordings] == [1_000, 4_000]
    table = "file,label,rate\ninner/105.mat,inner,12000\nnormal/97.mat,normal,\n"
    assert [recording.length for recording in load_table(tmp_path, table, model_rate=12_000).recordings] == [
        1_000,
        1_000,
    ]


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        "\ufeff" + TABLE.replace(",", ";").replace("\n", "\r\n").replace("/", "\\"),
        "Pump trials, May\n\n" + TABLE.replace("\n", "\n,,,\n\n").replace(",", " , "),
        TABLE.replace("file,label,rate,machine", "File Name,CLASS,Sample rate (Hz),Machine").replace(",", "\t"),
        TABLE.replace("8000", "8 kHz").replace("pump", "Pump"),
    ],
)
def test_table_loads_in_every_dialect(tmp_path, content):
    dataset = load_table(tmp_path, content)
    assert dataset.rate == 8_000
    assert [(recording.label, recording.group) for recording in dataset.recordings] == [
        ("worn", "pump1"),
        ("healthy", "pump2"),
    ]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("b.npy", "c.npy", r"line 3.*c\.npy does not exist"),
        ("b.npy", "a.npy", "same recording as line 2"),
        ("healthy", "Worn", "same class as 'worn'"),
        ("healthy", "", "line 3 has no readable label"),
        ("pump 2", "pump,2", "more cells than the header"),
        ("label", "state", "needs a header"),
        ("healthy,8000", "healthy,4000", "mixed sample rates"),
    ],
)
def test_invalid_table_error_names_cause(tmp_path, old, new, cause):
    with pytest.raises(InputError, match=cause):
        load_table(tmp_path, TABLE.replace(old, new))


def test_per_modality_files_with_different_rates_are_aligned(tmp_path):
    def make_sweep(rate, seconds=1.0):
        return np.sin(900 * (np.arange(int(rate * seconds)) / rate) ** 2)[None]

    save_wav(tmp_path / "v.wav", make_sweep(8_000), 8_000)
    save_wav(tmp_path / "a.wav", make_sweep(44_100, 1.01), 44_100)
    table = "vibration,acoustic,label\nv.wav,a.wav,worn\n"
    (recording,) = load_table(tmp_path, table, TWO_MODALITIES, sample_rate=8_000).recordings
    np.testing.assert_allclose(recording.signals["acoustic"][:, 99:], recording.signals["vibration"][:, 99:], atol=0.01)
    with pytest.raises(InputError, match="The table gives 8000 Hz"):
        load_table(tmp_path, "vibration,acoustic,label,rate\nv.wav,a.wav,worn,8000\n", TWO_MODALITIES)
    save_wav(tmp_path / "a.wav", make_sweep(44_100, 2), 44_100)
    with pytest.raises(InputError, match="from 1 to 2 s"):
        load_table(tmp_path, table, TWO_MODALITIES, sample_rate=8_000)


def test_ready_windows_load_from_arrays_mappings_and_npz(tmp_path):
    windows = make_noise(0, 600, 2).reshape(6, 2, 100)
    indices, classes = np.array([1, 0, 1, 0, 0, 1]), ["worn", "healthy"]
    names = [classes[index] for index in indices]
    by_modality = {"acoustic": windows[:, 1], "vibration": windows[:, :1]}
    np.savez(tmp_path / "stacked.npz", X=windows, y=indices)
    np.savez(tmp_path / "by_modality.npz", labels=1 - indices, classes=classes[::-1], **by_modality)
    for source in [(windows, indices), (by_modality, names), tmp_path / "stacked.npz", tmp_path / "by_modality.npz"]:
        dataset = load_dataset(source, TWO_MODALITIES, window=100, classes=classes)
        assert [recording.label for recording in dataset.recordings] == names
        np.testing.assert_array_equal(
            [recording.stacked(list(dataset.channels)) for recording in dataset.recordings], windows
        )


@pytest.mark.parametrize(
    ("shape", "labels", "cause"),
    [
        ((3, 100), [0, 1], "counts differ"),
        ((2, 100), [1, 2], "label 2 is not a class index"),
        ((2, 100), [0, 0.5], "not a class index"),
        ((2, 100), [[1, 0], [0, 1]], "one name or class index per window"),
        ((2, 100, 3), [0, 1], r"\(n, channels, window\)"),
        ((0, 100), [], "empty"),
    ],
)
def test_invalid_ready_windows_error_names_cause(shape, labels, cause):
    with pytest.raises(InputError, match=cause):
        load_dataset((np.ones(shape), labels), DEFAULT_MODALITIES, window=100, classes=["a", "b"])


def run_recipe(monkeypatch, layout, directory, *specs, **options):
    monkeypatch.setattr(sys, "argv", ["make_table.py", layout, str(directory)])
    runpy.run_path(str(Path(__file__).parents[2] / "examples/datasets/make_table.py"), run_name="__main__")
    return load_dataset(directory / "labels.csv", parse_modalities(specs), window=100, **options)


def test_cwru_recipe_writes_loadable_table(tmp_path, monkeypatch):
    for number, variables in {99: {98: 800, 99: 1_200}, 105: {105: 500}, 174: {173: 1_600}}.items():
        arrays = {
            f"X{file_number:03}_{end}_time": make_noise(file_number, size).T
            for file_number, size in variables.items()
            for end in ("DE", "FE")
        }
        scipy.io.savemat(tmp_path / f"{number}.mat", arrays)
    dataset = run_recipe(monkeypatch, "cwru", tmp_path, sample_rate=12_000)
    assert {recording.label: recording.length for recording in dataset.recordings} == {
        "Normal": 300,
        "IR007": 500,
        "IR014": 400,
    }


def test_ottawa_recipe_writes_loadable_table(tmp_path, monkeypatch):
    header = "Accelerometer 1 (m/s^2),Microphone (V),Accelerometer 2 (m/s^2),Temperature (Celsius)\n"
    (tmp_path / "1_Unloaded_Condition").mkdir()
    for name in ("1_Unloaded_Condition/H_H_1_0.csv", "K_A_6_1.csv", "Time.csv"):
        (tmp_path / name).write_text(header + format_rows("{v},{a},{v},28.4"), encoding="utf-8-sig")
    dataset = run_recipe(monkeypatch, "ottawa", tmp_path, "vibration=0", "acoustic=1")
    assert (dataset.classes, dataset.rate) == (("broken_rotor_bar", "healthy"), 42_000)


def test_hustmotor_recipe_writes_loadable_table(tmp_path, monkeypatch):
    header = (
        "Title:\tx\nLegend\tX\tY\tZ\tSound\nOn/Off\tON\tON\tON\tON\nVolts/Unit\t1.0\t1.0\t1.0\t1.0\nTime and Data\n"
    )
    for name in ("H_15HZ.txt", "BF_5HZ.txt"):
        (tmp_path / name).write_text(header + 2 * format_rows("{t:.8f}\t{v}\t{v}\t{v}\t{a}"))
    dataset = run_recipe(monkeypatch, "hustmotor", tmp_path, "vibration=X,Y,Z", "acoustic=Sound")
    assert (dataset.classes, dataset.rate, len(dataset.recordings)) == (("BF", "healthy"), 25_600, 4)
    assert dataset.channels == {"vibration": 3, "acoustic": 1}
