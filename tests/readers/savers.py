"""Writers that save one two-sensor signal in every supported format and layout."""

from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np
import openpyxl
import pyarrow
import pyarrow.parquet
import pyuff
import scipy.io
import soundfile
from nptdms import ChannelObject, TdmsWriter

from edgediag.spec.modalities import parse_modalities

RATE = 25_600
TWO_MODALITIES = parse_modalities(["vibration=0", "acoustic=1"])
DEFAULT_MODALITIES = parse_modalities([])
# Multiples of 2^-10, which every format holds exactly.
SIGNAL = (np.random.default_rng(0).integers(-1000, 1000, (2, 400)) / 1024).astype(np.float32)
TIMES = np.arange(SIGNAL.shape[1]) / RATE
TIMESTAMPS = np.datetime64("2024-05-01T23:59:59.995") + np.rint(TIMES * 1e6).astype("timedelta64[us]")


def make_noise(seed: int, length: int, channels: int = 1) -> np.ndarray:
    return np.random.default_rng(seed).normal(0, 0.1, (channels, length)).astype(np.float32)


def save_wav(path: Path, samples: np.ndarray, rate: int = RATE, subtype: str = "FLOAT") -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples.T, rate, subtype=subtype)
    return path


def format_rows(template: str = "{t:.8f},{v:.10f},{a:.10f}") -> str:
    """Return one line per sample of `SIGNAL`, formatted with `template`.

    Its fields are the index `n`, the time as `t` (seconds), `ms`, `us` or `stamp`, and the samples `v` (vibration) and
    `a` (acoustic).
    """
    return "".join(
        template.format(n=n, t=t, ms=t * 1e3, us=t * 1e6, stamp=stamp, v=float(v), a=float(a)) + "\n"
        for n, (t, stamp, v, a) in enumerate(zip(TIMES, TIMESTAMPS, *SIGNAL, strict=True))
    )


def save_v73(path: Path) -> None:
    with h5py.File(path, "w", userblock_size=512) as file:
        file["run/vibration"] = SIGNAL[:1]
        file["#refs#/a"] = SIGNAL[1:]
        file["run"].create_dataset("acoustic", data=[[file["#refs#/a"].ref]], dtype=h5py.ref_dtype)
        file["run/Fs"] = [[float(RATE)]]
        file["note"] = np.full((50, 1), ord("x"), np.uint16)
        file["note"].attrs["MATLAB_class"] = np.bytes_("char")
    mark_as_v73(path)


def mark_as_v73(path: Path) -> None:
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def save_tdms(path: Path) -> None:
    with TdmsWriter(path) as writer:
        for half in np.split(SIGNAL, 2, axis=1):
            writer.write_segment(
                [ChannelObject("run", f"ai{channel}", half[channel], {"wf_increment": 1 / RATE}) for channel in (0, 1)]
            )


def save_parquet(path: Path, **columns: np.ndarray) -> None:
    pyarrow.parquet.write_table(pyarrow.table({"x": SIGNAL[0], "sound": SIGNAL[1], **columns}), path)


def save_workbook(path: Path) -> None:
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes on run", 3])
    sheet = workbook.create_sheet("samples")
    for row in [["Pump 7"], [], ["time", "x", "sound"], *np.column_stack([TIMES, *SIGNAL]).tolist()]:
        sheet.append(row)
    workbook.save(path)


def save_uff(path: Path) -> None:
    geometry = {"rsp_dir": 1, "ref_node": 0, "ref_dir": 0, "abscissa_spacing": 1, "abscissa_spec_data_type": 17}
    data_types = {"type": 58, "func_type": 1, "binary": 0, "ordinate_spec_data_type": 0, "orddenom_spec_data_type": 0}
    datasets = [
        geometry | data_types | {"rsp_node": channel, "x": TIMES, "data": SIGNAL[channel].astype(float)}
        for channel in (0, 1)
    ]
    pyuff.UFF(str(path)).write_datasets(datasets, mode="overwrite")


def save_flac_of_unknown_length(path: Path) -> None:
    content = bytearray(save_wav(path, (SIGNAL * 32768).astype(np.int16), subtype="PCM_16").read_bytes())
    content[22:26] = bytes(4)  # the count of samples in STREAMINFO
    path.write_bytes(content)


def format_labview_export(names: str, template: str) -> str:
    step = f"{1 / RATE:E}"
    return (
        "LabVIEW Measurement\t\nDate\t2024/05/01\n***End_of_Header***\t\n\t\nChannels\t2\t\t\nSamples\t400\t400\t\n"
        f"X0\t0.0E+0\t0.0E+0\t\nDelta_X\t{step}\t{step}\t\n***End_of_Header***\t\t\t\n{names}\tComment\n{format_rows(template)}"
    )


def make_text_saver(content: str, encoding: str = "utf-8") -> Callable[[Path], object]:
    return lambda path: path.write_bytes(content.encode(encoding))


CLEAN_CSV = "time,x,sound\n" + format_rows()
SAVERS_WITH_RATE: dict[str, Callable[[Path], object]] = {
    "16-bit.wav": lambda path: save_wav(path, (SIGNAL * 32768).astype(np.int16), subtype="PCM_16"),
    "float.WAV": lambda path: save_wav(path, SIGNAL),
    "24-bit.flac": lambda path: save_wav(path, (SIGNAL * 32768).astype(np.int16), subtype="PCM_24"),
    "unknown-length.flac": save_flac_of_unknown_length,
    "long.rf64": lambda path: save_wav(path, SIGNAL),
    "long.w64": lambda path: save_wav(path, SIGNAL),
    "apple.aiff": lambda path: save_wav(path, SIGNAL),
    "audio.rec": lambda path: soundfile.write(path, SIGNAL.T, RATE, "FLOAT", format="WAV"),
    "integers.npz": lambda path: np.savez(path, data=(SIGNAL * 32768).astype(np.int16), dt=1 / RATE),
    "sheets.xlsx": save_workbook,
    "responses.uff": save_uff,
    "timed.npy": lambda path: np.save(path, np.column_stack([TIMES, *SIGNAL])),
    "matrix.npz": lambda path: np.savez_compressed(path, data=SIGNAL, rate=RATE),
    "named.npz": lambda path: np.savez(path, acoustic=SIGNAL[1], vibration=SIGNAL[0], t=TIMES),
    "v4.mat": lambda path: scipy.io.savemat(path, {"data": SIGNAL.T, "fs": float(RATE)}, format="4"),
    "struct.mat": lambda path: scipy.io.savemat(path, {"a": {"b": {"data": SIGNAL.T, "sr": RATE, "rate": 25}}}),
    "v73.mat": save_v73,
    "segments.tdms": save_tdms,
    "seconds.parquet": lambda path: save_parquet(path, time=TIMES, __index_level_0__=np.arange(400)),
    "stamps.parquet": lambda path: save_parquet(path, recorded=TIMESTAMPS),
    "clean.csv": make_text_saver(CLEAN_CSV),
    "excel.csv": make_text_saver(CLEAN_CSV.upper().replace("\n", "\r\n"), "utf-8-sig"),
    "old-mac.csv": make_text_saver(CLEAN_CSV.replace("\n", "\r")),
    "german.csv": make_text_saver(
        "Zeit;x (m/s²);Temp °C;Ton\n" + format_rows("{t:.8f};{v};21.5;{a}").replace(".", ","), "cp1252"
    ),
    "quoted-commas.csv": make_text_saver(format_rows('"{t:.8f}"|"{v}"|"{a}"').replace(".", ",").replace("|", ",")),
    "title.csv": make_text_saver("Pump 7, run 3\n2024-05-01\n\nGain,1.0,1.0\n" + CLEAN_CSV),
    "empty-rows.csv": make_text_saver("time,x,sound\n\n" + format_rows().replace("\n", "\n,,\n\n  \n", 30) + "\n\n"),
    "trailing-separator.tsv": make_text_saver("t\tx\tsound\t\n" + format_rows("{t:.8f}\t{v}\t{a}\t")),
    "padded.csv": make_text_saver("time , x , sound\n" + format_rows("{t:.8f} , {v:+.10e} , {a}")),
    "aligned.txt": make_text_saver("# time (s)  x (g)  sound (V)\n" + format_rows("{t:12.8f} {v:16.10f} {a:16.10f}")),
    "units-row.csv": make_text_saver("Time,x,sound\nms,g,V\n" + format_rows("{ms:.5f},{v},{a}")),
    "coarse-clock.csv": make_text_saver("time_s,x,sound\n" + format_rows("{t:.4f},{v},{a}")),
    "unnamed-clock.csv": make_text_saver(format_rows()),
    "pandas.csv": make_text_saver(",time,x,sound,label\n" + format_rows("{n},{t},{v},{a},healthy")),
    "stamps.csv": make_text_saver("when,x,sound\n" + format_rows("{stamp},{v},{a}")),
    "stamps-and-total.csv": make_text_saver(
        "when,x,sound\n" + format_rows("{stamp},{v},{a}").replace("T", " ") + "Total,0.5,0.5\n"
    ),
    "last-clock-and-mean.csv": make_text_saver("x,sound,when\n" + format_rows("{v},{a},{stamp}") + "Mean,0.5,0.5\n"),
    "label-and-date.tsv": make_text_saver(
        "x\tlabel\tsound\twhen\n" + format_rows("{v}\thealthy\t{a}\t{stamp}").replace("T", " ")
    ),
    "full-scale.csv": make_text_saver("FS: 5000 mV\n" + CLEAN_CSV),
    "exponent.csv": make_text_saver("Sampling frequency,2.560000E+04\nx,sound\n" + format_rows("{v},{a}")),
    "microseconds.csv": make_text_saver("Time (µs),x,sound\n" + format_rows("{us:.2f},{v},{a}"), "cp1252"),
    "unicode.txt": make_text_saver(CLEAN_CSV.replace(",", "\t"), "utf-16"),
    "footer.csv": make_text_saver(CLEAN_CSV + "End of data\n"),
    "logger.csv": make_text_saver(
        ";SampleRate, 25600,Hz\n;Headers, time,x,sound\n" + format_rows() + ";stopping, battery low\n"
    ),
    "two-clocks.txt": make_text_saver(
        format_labview_export("X_Value\tAccel\tX_Value\tSound", "{t:.6f}\t{v}\t{t:.6f}\t{a}")
    ),
    "untimed.lvm": make_text_saver(format_labview_export("X_Value\tAccel\tSound", "\t{v}\t{a}")),
    "stated-rate.txt": make_text_saver("Sampling rate:\t25.6 kHz\n\nx\tsound\n" + format_rows("{v}\t{a}")),
}
SAVERS_WITHOUT_RATE: dict[str, Callable[[Path], object]] = {
    "wide.npy": lambda path: np.save(path, SIGNAL),
    "tall.npy": lambda path: np.save(path, SIGNAL.T.astype(">f8")),
    "2020.01.02.03.04.05": make_text_saver(format_rows("{v}\t{a}")),
    "bare.csv": make_text_saver(format_rows("{v},{a}")),
    "numbered.csv": make_text_saver("0,1\n" + format_rows("{v},{a}")),
    "counter.csv": make_text_saver(",0,1\n" + format_rows("{n},{v},{a}")),
    "unitless-milliseconds.csv": make_text_saver("time,x,sound\n" + format_rows("{ms},{v},{a}")),
}
SAVERS = SAVERS_WITH_RATE | SAVERS_WITHOUT_RATE
TEXT_FILE_NAMES = [name for name in SAVERS if name.endswith((".csv", ".tsv", ".txt", ".lvm", ".05"))]
