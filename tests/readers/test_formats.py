"""Format-specific behavior of the readers."""

import h5py
import numpy as np
import pytest
import scipy.io
from nptdms import ChannelObject, TdmsWriter

from edgediag.readers.formats import read_columns, text
from edgediag.readers.reading import read_recordings
from edgediag.spec.errors import InputError
from edgediag.spec.modalities import parse_modalities
from tests.readers.savers import DEFAULT_MODALITIES, RATE, SIGNAL, format_rows, make_noise, mark_as_v73, save_wav


@pytest.mark.parametrize("header_count", [0, 80])
def test_wav_is_rejected_when_header_counts_too_few_samples(tmp_path, header_count):
    content = bytearray(save_wav(path := tmp_path / "crashed.wav", SIGNAL, subtype="PCM_16").read_bytes())
    size_offset = content.index(b"data") + 4
    content[4:8] = (size_offset - 4 + 4 * header_count).to_bytes(4, "little")
    content[size_offset : size_offset + 4] = (4 * header_count).to_bytes(4, "little")
    path.write_bytes(content)
    with pytest.raises(InputError, match=f"unfinished: its header counts {header_count} samples"):
        read_recordings(path, DEFAULT_MODALITIES)


def test_wav_with_trailing_chunk_is_accepted(tmp_path):
    content = save_wav(path := tmp_path / "tagged.wav", SIGNAL).read_bytes()
    content += b"iXML" + (200).to_bytes(4, "little") + b"x" * 200
    path.write_bytes(content[:4] + (len(content) - 8).to_bytes(4, "little") + content[8:])
    assert read_recordings(path, DEFAULT_MODALITIES)[0].length == 400


def test_lossy_audio_is_rejected(tmp_path):
    with pytest.raises(InputError, match="compressed with loss"):
        read_recordings(save_wav(tmp_path / "a.ogg", SIGNAL, 16_000, "VORBIS"), DEFAULT_MODALITIES)


def test_unknown_binary_file_is_named_in_error(tmp_path):
    (path := tmp_path / "samples.bin").write_bytes(make_noise(0, 5_000).tobytes())
    with pytest.raises(InputError, match=r"samples\.bin is not text"):
        read_recordings(path, DEFAULT_MODALITIES)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-be", "cp1252"])
def test_text_is_decoded_when_head_ends_inside_multibyte_character(tmp_path, monkeypatch, encoding):
    (path := tmp_path / "a.csv").write_text("Time (µs),x,label\n" + format_rows("{us:.2f},{v},äöüß"), encoding)
    for head_bytes in range(4_000, 4_060, 2):
        monkeypatch.setattr(text, "HEAD_BYTES", head_bytes)
        assert [(column.name, column.rate, len(column.values)) for column in read_columns(path)] == [("x", RATE, 400)]


@pytest.mark.parametrize("arrays", [{"windows": (10, 256)}, {"X": (10, 1, 256), "y": (10,)}])
def test_ready_windows_are_read_as_recordings_not_channels(tmp_path, arrays):
    saved = {name: np.random.default_rng(0).normal(size=shape).astype(np.float32) for name, shape in arrays.items()}
    np.savez(tmp_path / "ready.npz", rate=RATE, **saved)
    windows = [
        recording.signals["vibration"] for recording in read_recordings(tmp_path / "ready.npz", DEFAULT_MODALITIES)
    ]
    np.testing.assert_array_equal(windows, next(iter(saved.values())).reshape(10, 1, 256))


def save_channels_and_cells(path, cells, version):
    """Save a struct array `Y` with a name and a rate per element, and `cells` as the cell array `runs`."""
    fields = {"Name": ["current_1", "vibration_1"], "Data": list(SIGNAL), "Fs": [1_000.0, float(RATE)]}
    if version == 7:
        channels = np.array(list(zip(*fields.values(), strict=True)), [(name, object) for name in fields])
        scipy.io.savemat(path, {"Y": channels, "runs": cells})
        return
    with h5py.File(path, "w", userblock_size=512) as file:
        store = file.create_group("#refs#")

        def store_reference(value):
            is_text = isinstance(value, str)
            data = np.array([ord(letter) for letter in value], np.uint16) if is_text else value
            node = store.create_dataset(str(len(store)), data=np.atleast_2d(data))
            node.attrs["MATLAB_class"] = np.bytes_("char" if is_text else "double")
            return node.ref

        for name, values in fields.items():
            file.create_dataset(f"Y/{name}", data=[[store_reference(value)] for value in values], dtype=h5py.ref_dtype)
        file.create_dataset("runs", data=[list(map(store_reference, row)) for row in cells.T], dtype=h5py.ref_dtype)
        file["runs"].attrs["MATLAB_class"] = np.bytes_("cell")
    mark_as_v73(path)


@pytest.mark.parametrize("version", [7, 7.3])
def test_struct_arrays_and_cells_are_read_identically_in_both_mat_versions(tmp_path, version):
    cells = np.empty((2, 3), object)
    for index in np.ndindex(cells.shape):
        cells[index] = make_noise(3 * index[0] + index[1], 100)[0]
    save_channels_and_cells(path := tmp_path / "a.mat", cells, version)
    (named,) = read_recordings(path, parse_modalities(["vibration=vibration_1"]))
    assert named.rate == RATE
    assert np.array_equal(named.signals["vibration"], SIGNAL[1:])
    (second,) = read_recordings(path, parse_modalities(["vibration=runs.2"]))
    np.testing.assert_array_equal(second.signals["vibration"][0], cells[1, 0])


def test_tdms_scale_is_applied_or_rejected_if_unsupported(tmp_path):
    def read_scaled(scale_type):
        scale = {"Scale_Type": scale_type, "Linear_Slope": 2**-10, "Linear_Y_Intercept": 0.0}
        properties = {"NI_Number_Of_Scales": 1} | {f"NI_Scale[0]_{key}": value for key, value in scale.items()}
        with TdmsWriter(tmp_path / "a.tdms") as writer:
            writer.write_segment([ChannelObject("run", "ai0", (SIGNAL[0] * 1024).astype(np.int16), properties)])
        return read_recordings(tmp_path / "a.tdms", DEFAULT_MODALITIES)[0].signals["vibration"]

    np.testing.assert_array_equal(read_scaled("Linear"), SIGNAL[:1])
    with pytest.raises(InputError, match=r"scales ai0 .*Logarithmic"):
        read_scaled("Logarithmic")
