"""Reading a corrupted file returns recordings or raises InputError. Set EDGEDIAG_FUZZ_ROUNDS for a longer run."""

import os
import random

import pytest

from edgediag.datasets.dataset import load_dataset
from edgediag.readers.reading import read_recordings
from edgediag.spec.errors import InputError
from tests.readers.savers import SAVERS, SIGNAL, TEXT_FILE_NAMES, TWO_MODALITIES, save_wav

ROUNDS = int(os.environ.get("EDGEDIAG_FUZZ_ROUNDS", "12"))
TOKENS = [*(bytes([byte]) for byte in b',;\t\n\r"-.#( 0\x00\xff'), b"nan", b"1e999", b"1e308", b"time", b"9" * 5_000]
# SciPy's and HDF5's C code is not safe against corrupted bytes.
FUZZED_FILE_NAMES = [name for name in SAVERS if not name.endswith(".mat")]


def corrupt_bytes(content: bytes, rng: random.Random) -> bytes:
    for _ in range(rng.randint(1, 4)):
        offset = rng.randrange(min(len(content), rng.choice([60, 300, 10**6])) + 1)
        token = rng.choice([*TOKENS, rng.randbytes(2)])
        content = rng.choice(
            [
                content[:offset] + token + content[offset:],
                content[:offset] + token + content[offset + len(token) :],
                content[:offset] + content[offset + rng.randrange(40) :],
                content.replace(rng.choice(TOKENS[:11]), token[:8]),
                content[:offset] if rng.random() < 0.3 else content,
            ]
        )
    return content


def check_corrupted_reads(read, path, content, rounds, uses_internal_parser):
    rng = random.Random(path.name)
    for _ in range(rounds):
        path.write_bytes(corrupt_bytes(content, rng))
        try:
            assert all(recording.length for recording in read(path))
        except InputError as error:
            # The catch-all for the libraries' errors must not hide a bug in edgediag's parser.
            programming_errors = (
                IndexError | KeyError | TypeError | AttributeError | AssertionError | ZeroDivisionError | Warning
            )
            assert not (uses_internal_parser and isinstance(error.__cause__, programming_errors))


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("name", FUZZED_FILE_NAMES)
def test_corrupted_recording_is_read_or_raises_input_error(tmp_path, name):
    SAVERS[name](path := tmp_path / name)
    uses_internal_parser = name in TEXT_FILE_NAMES
    check_corrupted_reads(
        lambda path: read_recordings(path, TWO_MODALITIES, model_rate=12_000),
        path,
        path.read_bytes(),
        ROUNDS,
        uses_internal_parser,
    )


def test_corrupted_label_table_is_read_or_raises_input_error(tmp_path):
    for name in ("a.wav", "b.wav"):
        save_wav(tmp_path / name, SIGNAL)
    table = b"Trials\nfile,label,rate,machine,vibration columns\na.wav,0,25600,m1,0\nb.wav,1,25.6k,m2,\n"
    check_corrupted_reads(
        lambda path: load_dataset(path, TWO_MODALITIES, window=64).recordings,
        tmp_path / "t.csv",
        table,
        20 * ROUNDS,
        True,
    )
