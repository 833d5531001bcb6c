import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.io

from edgediag.readers import formats
from edgediag.readers.reading import read_recordings, stream_recordings
from edgediag.signals.folders import find_recordings
from edgediag.spec.errors import InputError
from edgediag.spec.modalities import format_mode_name, parse_modalities
from tests.readers.savers import (
    CLEAN_CSV,
    DEFAULT_MODALITIES,
    RATE,
    SAVERS,
    SAVERS_WITH_RATE,
    SIGNAL,
    TEXT_FILE_NAMES,
    TWO_MODALITIES,
    format_rows,
    make_noise,
    save_wav,
)


def read_text(directory, content, *specs):
    (directory / "take.csv").write_text(content, encoding="utf-8")
    return read_recordings(directory / "take.csv", parse_modalities(specs))


@pytest.mark.parametrize("name", SAVERS)
def test_every_format_and_layout_gives_same_samples(tmp_path, name):
    SAVERS[name](tmp_path / name)
    (recording,) = read_recordings(tmp_path / name, TWO_MODALITIES)
    np.testing.assert_array_equal(recording.stacked(["vibration", "acoustic"]), SIGNAL)
    assert recording.signals["acoustic"].dtype == np.float32
    assert recording.rate == (RATE if name in SAVERS_WITH_RATE else None)


@pytest.mark.parametrize("name", [name for name in SAVERS if name not in TEXT_FILE_NAMES])
@pytest.mark.parametrize("length_fraction", [0, 0.02, 0.7])
def test_truncated_file_is_named_in_error(tmp_path, name, length_fraction):
    SAVERS[name](path := tmp_path / name)
    path.write_bytes(path.read_bytes()[: int(length_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=name):
        read_recordings(path, TWO_MODALITIES)


def test_wav_with_unknown_data_size_is_accepted(tmp_path):
    content = save_wav(path := tmp_path / "piped.wav", SIGNAL).read_bytes()
    size = content.index(b"data") + 4
    path.write_bytes(content[:size] + b"\xff" * 4 + content[size + 4 :])
    assert read_recordings(path, TWO_MODALITIES)[0].length == 400


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (CLEAN_CSV + "0.015625,0.5", "row 402.*truncated"),
        (CLEAN_CSV + "0.015625,oops,0.5\n", "column x: row 402.*oops"),
        ("time,x,sound\n0.0,n/a,0.5\n" + format_rows(), "row 2.*n/a"),
        ("x,sound\n" + format_rows("{v:.3f} g,{a}"), "column x: row 2"),
        ("time,x,sound\n", "no rows of numbers"),
        ("x;y\n" + "875;1,204\n1,310;-990\n" * 20, "thousands"),
        ("time,x\n" + "".join(f"{number * 7 % 5},0.{number}\n" for number in range(99)), "not evenly spaced"),
        ("Sample rate: 51200\n" + CLEAN_CSV, "51200 Hz.*25600 Hz"),
        (",".join(["0.5"] * 2000), "limit is 1,024"),
    ],
    ids=lambda value: value[-12:],
)
def test_invalid_text_error_names_cause(tmp_path, content, cause):
    with pytest.raises(InputError, match=cause):
        read_text(tmp_path, content)


def test_decimal_comma_column_is_distinguished_from_two_integer_columns(tmp_path):
    (commas,) = read_text(tmp_path, "x\n" + format_rows("{v:.10f}").replace(".", ","))
    np.testing.assert_array_equal(commas.signals["vibration"], SIGNAL[:1])
    counts = (SIGNAL * 1024).astype(int)
    (integers,) = read_text(tmp_path, "".join(f"{vibration},{acoustic}\n" for vibration, acoustic in counts.T))
    np.testing.assert_array_equal(integers.signals["vibration"], counts)


def test_empty_named_column_is_read_as_nan(tmp_path):
    (recording,) = read_text(tmp_path, "time,x,sound\n" + format_rows("{t},{v},"), "vibration=0", "acoustic=1")
    assert np.isnan(recording.signals["acoustic"]).all()


def test_time_restart_or_gap_starts_new_recording(tmp_path):
    recordings = read_text(tmp_path, CLEAN_CSV + format_rows() + format_rows("9{t:.8f},{v},{a}"))
    assert [(recording.length, recording.rate, recording.source[-2:]) for recording in recordings] == [
        (400, RATE, f"#{number}") for number in (1, 2, 3)
    ]


@pytest.mark.parametrize(
    ("selectors", "expected"),
    [("1", [2]), ("MICROPHONE", [2]), ("accel*", [1, 3]), ("Accel 2 (g),0", [3, 1]), ("temperature", [4])],
)
def test_columns_are_selected_by_index_name_or_pattern(tmp_path, selectors, expected):
    content = "time,Accel 1 (g),Microphone (V),Accel 2 (g),Temperature\n" + format_rows("{t},1,2,3,4")
    assert read_text(tmp_path, content, f"s={selectors}")[0].signals["s"][:, 0].tolist() == expected


@pytest.mark.parametrize(
    ("specs", "cause"),
    [
        (["vibration=2"], "no column '2'.*0: acoustic, 1: vibration"),
        (["vibration=0", "acoustic=1"], "calls column 0 'acoustic'"),
        (["a=0", "b=0"], "both a and b"),
        (["a", "b"], "several signals"),
    ],
)
def test_ambiguous_column_selection_is_rejected(tmp_path, specs, cause):
    with pytest.raises(InputError, match=cause):
        read_text(tmp_path, "acoustic,vibration\n" + format_rows("{a},{v}"), *specs)


def test_sensor_named_after_location_accepts_accelerometer_column(tmp_path):
    (recording,) = read_text(tmp_path, "accel 1,accel 2\n" + format_rows("{v},{a}"), "vibration=0", "fan=1")
    np.testing.assert_array_equal(recording.signals["fan"], SIGNAL[1:])


@pytest.mark.parametrize("specs", [[], ["vibration=0"], ["vibration=*_DE_time"]])
def test_error_lists_variables_when_several_match(tmp_path, specs):
    scipy.io.savemat(tmp_path / "99.mat", {"X098_DE_time": SIGNAL[0], "X099_DE_time": SIGNAL[1]})
    with pytest.raises(InputError, match=r"X098_DE_time \(400 samples\), X099_DE_time"):
        read_recordings(tmp_path / "99.mat", parse_modalities(specs))


@pytest.mark.parametrize("name", ["objects.npy", "objects.npz"])
def test_object_array_is_rejected_without_unpickling(tmp_path, name):
    class FileCreator:
        def __reduce__(self):
            return open, (str(tmp_path / "marker"), "w")

    (np.save if name.endswith("npy") else np.savez)(tmp_path / name, np.array([FileCreator()], object))
    with pytest.raises(InputError, match=name):
        read_recordings(tmp_path / name, DEFAULT_MODALITIES)
    assert not (tmp_path / "marker").exists()


def test_size_limit_counts_uncompressed_bytes_and_exempts_audio(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_BYTES", 2_000)
    np.savez_compressed(tmp_path / "packed.npz", x=np.zeros(10_000))
    (tmp_path / "large.csv").write_text(CLEAN_CSV)
    for name in ("packed.npz", "large.csv"):
        with pytest.raises(InputError, match="the limit is"):
            read_recordings(tmp_path / name, DEFAULT_MODALITIES)
    assert read_recordings(save_wav(tmp_path / "large.wav", SIGNAL), DEFAULT_MODALITIES)[0].length == 400


def test_file_is_resampled_only_when_its_rate_is_known_and_consistent(tmp_path):
    wav = save_wav(tmp_path / "a.wav", SIGNAL)
    np.save(npy := tmp_path / "a.npy", SIGNAL)
    with pytest.raises(InputError, match=r"12000 Hz.*25600 Hz"):
        read_recordings(wav, DEFAULT_MODALITIES, sample_rate=12_000)
    (halved,) = read_recordings(npy, DEFAULT_MODALITIES, sample_rate=RATE, model_rate=RATE / 2)
    assert (halved.rate, halved.length) == (RATE / 2, 200)
    (unknown,) = read_recordings(npy, DEFAULT_MODALITIES, model_rate=RATE / 2)
    assert (unknown.rate, unknown.length) == (None, 400)


def test_long_wav_is_streamed_in_bounded_memory(tmp_path):
    samples = make_noise(0, 3_000_000, 2)
    (stream,) = stream_recordings(save_wav(tmp_path / "long.wav", samples, 48_000), TWO_MODALITIES, model_rate=12_000)
    tracemalloc.start()
    length = sum(block["acoustic"].shape[1] for block in stream.blocks)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert length == 750_000
    assert peak < samples.nbytes / 3


def test_reading_wav_imports_no_other_format_library(tmp_path):
    code = (
        "import sys; from edgediag.datasets import dataset; from edgediag.readers import reading;"
        "from edgediag.spec import modalities;"
        "reading.read_recordings(sys.argv[1], modalities.parse_modalities([]));"
        "print({'pyarrow', 'h5py', 'nptdms', 'scipy', 'torch', 'pyuff', 'chardet'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", code, save_wav(tmp_path / "a.wav", SIGNAL)], text=True)
    assert output.strip() == "set()"


def test_find_recordings_skips_hidden_files_and_documents(tmp_path):
    for name in ("b.WAV", "a/c.csv", "._b.wav", ".cache/d.wav", "README.txt", "photo.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_recordings(tmp_path) == [tmp_path / "a/c.csv", tmp_path / "b.WAV"]


def test_modalities_keep_their_order():
    modalities = parse_modalities(["vibration = 0, 2", "acoustic=Sound"])
    assert [modality.columns for modality in modalities] == [("0", "2"), ("Sound",)]
    assert format_mode_name(modality.name for modality in modalities) == "vibration+acoustic"


@pytest.mark.parametrize("specs", [["a=0", "A=1"], ["a-b=0"], ["../a=0"], ["rate=0"], ["class=0"], ["0"], ["a="]])
def test_invalid_modalities_are_rejected(specs):
    with pytest.raises(InputError, match="modality"):
        parse_modalities(specs)


@pytest.mark.parametrize(
    ("name", "specs", "rate", "shapes", "first_sample"),
    [
        ("174.mat", ["vibration=*_DE_time"], None, [(1, 63_788)], None),
        ("InnerRaceFault_vload_1.mat", [], 48_828, [(1, 146_484)], None),
        ("InnerRaceFault_vload_1.mat", ["vibration=gs"], 48_828, [(1, 146_484)], None),
        ("ottawa_excerpt.csv", [], None, [(4, 4_200)], 6.58699),
        ("ottawa_excerpt.csv", ["vibration=Accelerometer 1"], None, [(1, 4_200)], 6.58699),
        ("daq_export.txt", ["vibration=X,Y,Z"], 25_600, [(3, 3_000)] * 2, 4.007797),
    ],
)
def test_published_recordings_have_expected_rate_and_shape(shared, name, specs, rate, shapes, first_sample):
    recordings = read_recordings(shared / "samples" / name, parse_modalities(specs))
    assert [(recording.rate, recording.signals["vibration"].shape) for recording in recordings] == [
        (rate, shape) for shape in shapes
    ]
    assert first_sample is None or recordings[0].signals["vibration"][0, 0] == pytest.approx(first_sample)


def test_unit_row_does_not_duplicate_unit_in_column_name(tmp_path):
    (recording,) = read_text(tmp_path, "x (g),y (g)\ng,g\n" + "0.5,1.5\n" * 40, "vibration=y")
    assert recording.signals["vibration"].tolist() == [[1.5] * 40]


def test_find_recordings_skips_system_directories(tmp_path):
    for directory in ("$RECYCLE.BIN", "System Volume Information", "lost+found", "@eaDir", "monday"):
        (tmp_path / directory).mkdir()
        (tmp_path / directory / "take.wav").touch()
    assert find_recordings(tmp_path) == [tmp_path / "monday/take.wav"]
