import numpy as np
import pytest
import torch
from scipy import signal
from torch import nn

from edgediag.backends.onnxruntime import OnnxRuntimeBackend, open_session
from edgediag.export.onnx_model import to_onnx
from edgediag.graph.run import predict
from edgediag.importers.preprocessing import OperatorModule
from edgediag.importers.teacher import Preprocessor
from edgediag.onnx_graph.builder import OnnxBuilder
from edgediag.onnx_graph.preprocessing import Value, emit_operator
from edgediag.spec.errors import InputError
from edgediag.spec.preprocessing import OPERATORS
from tests import zoo
from tests.agreement import assert_close, assert_export_matches


def compute_spectrum(x):
    return np.abs(np.fft.fft(x))[..., : x.shape[-1] // 2]


def standardize(x):
    return (x - x.mean(-1, keepdims=True)) / x.std(-1, ddof=1, keepdims=True)


def compute_mel_power(x, slaney=False, pad=16, taper="hann", periodic=True):
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad)], "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(padded, 32, -1)[:, :, ::8]
    power = np.abs(np.fft.rfft(frames * signal.get_window(taper, 32, periodic))) ** 2
    if slaney:  # 200/3 Hz per mel up to 1 kHz, then 27 mels for each factor of 6.4
        mels = np.linspace(0, 15 + 27 * np.log(4) / np.log(6.4), 8)
        edges = np.array([mel * 200 / 3 if mel < 15 else 1000 * 6.4 ** ((mel - 15) / 27) for mel in mels])
    else:
        edges = 700 * np.expm1(np.linspace(0, np.log1p(4000 / 700), 8))
    heights = 2 / (edges[2:] - edges[:-2]) if slaney else np.ones(6)
    filters = [np.interp(np.fft.rfftfreq(32, 1 / 8000), edges[i : i + 3], [0, heights[i], 0]) for i in range(6)]
    return np.einsum("mf,bctf->bcmt", filters, power)


FORMULAS = {
    "none": lambda x: x,
    "ZScore": standardize,
    "minmax": lambda x: (x - x.min(-1, keepdims=True)) / np.ptp(x, axis=-1, keepdims=True),
    "symmetric": lambda x: 2 * (x - x.min(-1, keepdims=True)) / np.ptp(x, axis=-1, keepdims=True) - 1,
    "global:mean=1/-2,std=2e+1": lambda x: (x - [[1], [-2]]) / 20,
    "fft": compute_spectrum,
    "fft:divide=1 + log:eps=0.01": lambda x: np.log(compute_spectrum(x) / x.shape[-1] + 0.01),
    "zscore+fft+zscore": lambda x: standardize(compute_spectrum(standardize(x))),
    "logmel:n_fft=32,hop=8,mels=6": lambda x: np.log(compute_mel_power(x) + 1e-6),
    "logmel:n_fft=32,hop=8,mels=6,window=Hamming,center=false": lambda x: np.log(
        compute_mel_power(x, pad=0, taper="hamming") + 1e-6
    ),
    "mel:n_fft=32,hop=8,mels=6,window=hamming,periodic=0": lambda x: compute_mel_power(
        x, taper="hamming", periodic=False
    ),
    "mel:n_fft=32,hop=8,mels=6,slaney=true+db": lambda x: 10 * np.log10(compute_mel_power(x, slaney=True)),
}


@pytest.mark.parametrize("normalize", FORMULAS)
def test_exported_graph_matches_formula_of_each_setting(normalize):
    torch.manual_seed(0)
    example = FORMULAS[normalize](np.random.default_rng(0).normal(size=(1, 2, zoo.WINDOW)))
    model = nn.Sequential(nn.Flatten(), nn.Linear(example.size, zoo.CLASSES)).eval()
    teacher, _, _, windows = zoo.capture_teacher(model, zoo.TWO_SENSORS, normalize)
    prepared = torch.from_numpy(FORMULAS[normalize](windows.double().numpy())).float()
    assert_close(predict(teacher.graph(), windows), model(prepared).detach())
    exported = assert_export_matches(teacher.graph(), windows)
    assert not {"DFT", "STFT"} & {node.op_type for node in exported.graph.node}

    prepared[:, 0] = 0  # an absent sensor is zeros after normalisation
    assert_close(
        OnnxRuntimeBackend(to_onnx(teacher.graph(["acoustic"]))).compute_logits(windows[:, 1:].numpy()),
        model(prepared).detach(),
    )


REQUIRED_OPTIONS = {"global": ":mean=1/-2,std=3", "mel": ":n_fft=16,mels=4"}


@pytest.mark.parametrize("name", OPERATORS)
@pytest.mark.parametrize("window", [45, 64])
def test_each_renderer_matches_the_reference(name, window):
    (operator,) = zoo.make_spec({"v": 2}, window, 8000.0, name + REQUIRED_OPTIONS.get(name, "")).operators
    samples = np.random.default_rng(0).uniform(0.1, 2, (1, 2, window)).astype(np.float32)
    expected = operator.compute_reference(samples.astype(np.float64))
    assert_close(OperatorModule(operator)(torch.from_numpy(samples)), expected)
    builder = OnnxBuilder("preprocessing")
    output = emit_operator(builder, operator, Value("samples", samples.shape)).read(builder)
    model = builder.serialize_model({"samples": samples.shape}, {output: expected.shape})
    assert_close(open_session(model, 1).run(None, {"samples": samples})[0], expected)


@pytest.mark.parametrize(
    ("normalize", "ignores_gain", "ignores_offset"),
    [
        ("none", False, False),
        ("zscore+own module", True, True),
        ("global:mean=1,std=2+symmetric+fft", True, True),
        ("fft+log", False, False),
        ("logmel+global:mean=1,std=2+zscore", True, False),
        ("global:mean=1,std=2+fft+zscore", False, False),
        ("log+fft+zscore", False, False),
    ],
)
def test_invariances_propagate_through_the_operators(normalize, ignores_gain, ignores_offset):
    spec = zoo.make_spec({"v": 1}, 512, 8000.0, normalize)
    assert spec.ignores_gain == ignores_gain
    assert spec.ignores_offset == ignores_offset


def test_selecting_sensors_reduces_per_channel_options():
    spec = zoo.make_spec({"v": 1, "a": 2}, 512, None, "fft + global:mean=1/2e+1/3,std=4")
    assert spec.select_sensors(["a"]).normalize == "fft+global:mean=2e+1/3,std=4"


@pytest.mark.parametrize("window", [97, 250, 1000])
def test_fft_accepts_any_window_length(window):
    windows = torch.randn(2, 1, window, generator=torch.Generator().manual_seed(0))
    assert_close(
        Preprocessor(zoo.make_spec({"v": 1}, window, None, "fft"))(windows)[0], compute_spectrum(windows.numpy())
    )


def test_fft_dc_bin_is_zero_after_zscore():
    windows = torch.randn(8, 1, 256, generator=torch.Generator().manual_seed(0)) + 3
    (logs,) = Preprocessor(zoo.make_spec({"v": 1}, 256, None, "zscore+fft+log"))(windows)
    assert_close(logs, np.log(compute_spectrum(standardize(windows.double().numpy())) + 1e-6))


def test_exported_zscore_ignores_gain():
    torch.manual_seed(0)
    teacher, _, _, windows = zoo.capture_teacher(zoo.build_stacked().eval(), zoo.TWO_SENSORS)
    backend, quiet = OnnxRuntimeBackend(to_onnx(teacher.graph())), 0.003 * windows.numpy()
    for gain in (1e-4, 1e4):
        assert_close(backend.compute_logits(gain * quiet), backend.compute_logits(quiet))


def test_custom_module_is_exported_and_not_pruned():
    torch.manual_seed(0)
    custom_module, model = nn.Sequential(nn.Conv1d(1, 2, 5), nn.Tanh()).eval(), zoo.build_stacked().eval()
    teacher, _, _, windows = zoo.capture_teacher(model, normalize="none", custom_preprocessing=custom_module)
    assert_close(
        OnnxRuntimeBackend(to_onnx(teacher.graph())).compute_logits(windows.numpy()),
        model(custom_module(windows)).detach(),
    )
    assert len(teacher.graph().titles) == 3


@pytest.mark.parametrize(
    ("normalize", "message"),
    [
        ("whiten", "no step 'whiten'"),
        ("global", "mean=...,std=..."),
        ("log:base=2", "eps"),
        ("mel", "sample_rate"),
        ("fft:divide=2", "divide must be 1, 0, true or false"),
        ("fft:length=8", "no option 'length'"),
        ("global:mean=1/2,std=1", "one for each of the 1 channels"),
    ],
)
def test_invalid_normalize_raises_descriptive_error(normalize, message):
    with pytest.raises(InputError, match=message):
        Preprocessor(zoo.make_spec({"v": 1}, 512, None, normalize))
