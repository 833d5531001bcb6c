import argparse
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch.nn.utils import prune

from edgediag.graph.run import predict
from edgediag.importers.checkpoint import copy_for_inference, load_model
from edgediag.importers.source import build_module
from edgediag.spec.errors import InputError
from tests import zoo
from tests.agreement import assert_close

SOURCE = """
from torch import nn
from neighbor import stem

class Net(nn.Module):
    def __init__(self, width, classes=2, name=""):
        super().__init__()
        self.body, self.fc = stem(width), nn.Linear(width, classes)

    def forward(self, x):
        return self.fc(self.body(x).view(x.size(0), -1))

def make():
    return Net(6, 4)

if __name__ == "__main__":
    import torch
    torch.save(make(), "module.pt")
"""
STEM_SOURCE = """
from torch import nn
def stem(width):
    return nn.Sequential(nn.Conv1d(1, width, 9), nn.BatchNorm1d(width), nn.ReLU(), nn.AdaptiveAvgPool1d(1))
"""


@pytest.fixture
def source(tmp_path):
    directory = tmp_path / "my models-v2"
    directory.mkdir()
    (directory / "neighbor.py").write_text(STEM_SOURCE)
    (directory / "fault-net.py").write_text(SOURCE)
    return directory / "fault-net.py"


@pytest.fixture
def original(source):
    return zoo.randomize_norms(build_module(f"{source}:make"))


def rename_keys(state, prefix="", infix=""):
    return {prefix + key.replace("body.", f"body.{infix}"): value for key, value in state.items()}


CHECKPOINT_FORMS = {
    "bare": lambda state: state,
    "lightning": lambda state: {
        "state_dict": rename_keys(state, "model.") | {"loss.weight": torch.ones(4)},
        "epoch": 3,
    },
    "with an optimizer": lambda state: {"model": state, "optimizer": {"state": {0: {"exp_avg": torch.ones(2, 2)}}}},
    "with numpy and argparse": lambda state: {
        "model_state_dict": state,
        "args": argparse.Namespace(lr=0.1),
        "best": np.float64(0.9),
        "history": np.arange(3, dtype=np.float32),
    },
    "under a custom key": lambda state: {"encoder_weights": state},
    "data parallel": lambda state: rename_keys(state, "module."),
    "compiled": lambda state: rename_keys(state, "_orig_mod."),
    "parallel in the middle": lambda state: rename_keys(state, "model.", "module."),
}


def assert_same_weights(model, original):
    for (name, tensor), expected in zip(model.state_dict().items(), original.state_dict().values(), strict=True):
        assert torch.equal(tensor, expected), name


@pytest.mark.filterwarnings("ignore:Ignored in")
@pytest.mark.parametrize("form", CHECKPOINT_FORMS)
def test_every_checkpoint_form_loads(form, source, original, tmp_path):
    torch.save(CHECKPOINT_FORMS[form](original.state_dict()), tmp_path / "w.pth")
    assert_same_weights(load_model(tmp_path / "w.pth", f"{source}:make"), original)


@pytest.mark.parametrize("key", ["body.0.total_ops", "n_averaged", "criterion.weight", "aux_loss_fn.pos_weight"])
@pytest.mark.parametrize("prefix", ["", "module.", "model."])
def test_non_weight_keys_are_ignored_with_warning(key, prefix, source, original, tmp_path):
    torch.save(rename_keys(original.state_dict() | {key: torch.ones(1)}, prefix), tmp_path / "w.pth")
    with pytest.warns(UserWarning, match=f"Ignored in .*{key}"):
        assert_same_weights(load_model(tmp_path / "w.pth", f"{source}:make"), original)


@pytest.mark.parametrize("key", ["body.4.weight", "alpha", "glossary.bias", "fc.weight_mask"])
def test_unexpected_weight_key_is_rejected(key, source, original, tmp_path):
    torch.save(original.state_dict() | {key: torch.ones(1)}, tmp_path / "w.pth")
    with pytest.raises(InputError, match=f"{key} is not in the model.*without them"):
        load_model(tmp_path / "w.pth", f"{source}:make")


def test_pruning_masks_are_applied_whether_or_not_the_model_is_built_pruned(source, original, tmp_path):
    prune.l1_unstructured(original.body[0], "weight", 0.5)
    torch.save(rename_keys(original.state_dict(), "model."), tmp_path / "w.pth")
    built_pruned = "def pruned():\n    prune.identity((net := make()).body[0], 'weight')\n    return net\n"
    source.write_text(f"from torch.nn.utils import prune\n{SOURCE}\n{built_pruned}")
    for name in ("make", "pruned"):
        teacher, _, preprocessor, windows = zoo.capture_teacher(load_model(tmp_path / "w.pth", f"{source}:{name}"))
        assert_close(predict(teacher.graph(), windows), original.eval()(*preprocessor(windows)).detach())


@pytest.mark.parametrize(
    "clamp",
    [
        lambda weight: weight.data.clamp_(-0.1, 0.1),
        lambda weight: setattr(weight, "data", weight.data.clamp(-0.1, 0.1)),
        lambda weight: torch.no_grad()(weight.clamp_)(-0.1, 0.1),
    ],
    ids=["in place", "assigned", "without gradients"],
)
def test_parameter_clamped_in_forward_is_captured_as_clamped(clamp, original):
    original.register_forward_pre_hook(lambda module, _: [clamp(module.body[0].weight), None][1])
    teacher, _, preprocessor, windows = zoo.capture_teacher(original)
    assert original.body[0].weight.abs().max() > 0.2
    assert_close(predict(teacher.graph(), windows), original.eval()(*preprocessor(windows)).detach())
    assert sum(node.is_layer for node in teacher.graph().nodes) == 2


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize(("protocol", "extra"), [(4, 0), (5, 0), (2, np.array(["inner", None], dtype=object))])
def test_intact_file_that_needs_trust_is_not_reported_as_damaged(protocol, extra, zipped, source, original, tmp_path):
    stored, path = {"model": original.state_dict(), "classes": extra}, tmp_path / "w.pth"
    torch.save(stored, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match="trust=True"):
        load_model(path, f"{source}:make")
    assert_same_weights(load_model(path, f"{source}:make", trust=True), original)
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(InputError, match="damaged"):
        load_model(path, f"{source}:make", trust=True)


def test_intact_non_checkpoint_is_not_reported_as_damaged(source, tmp_path):
    np.savez(tmp_path / "w.npz", weight=np.ones((2, 2)))
    (tmp_path / "w.pkl").write_bytes(pickle.dumps({"weight": [1.0]}))
    for name in ("w.npz", "w.pkl"):
        with pytest.raises(InputError, match="Give a PyTorch checkpoint"):
            load_model(tmp_path / name, f"{source}:make", trust=True)


@pytest.mark.parametrize("name", ["w.h5", "w.keras", "w.TFLITE"])
def test_error_for_other_framework_shows_onnx_export_code(name, tmp_path):
    (tmp_path / name).write_bytes(b"\x89HDF\r\n\x1a\n")
    with pytest.raises(InputError, match=rf'(?s)Export its model to ONNX.*"{name}".*teacher.onnx'):
        load_model(tmp_path / name, None)


@pytest.mark.parametrize("arguments", [[], ["cfg={'width': 6}"]])
def test_suggested_factory_for_config_constructor_builds_model(arguments, source):
    configured = "class Configured(Net):\n    def __init__(self, cfg):\n        super().__init__(cfg.width)\n"
    source.write_text(f"from argparse import Namespace\n{SOURCE}\n{configured}")
    with pytest.raises(InputError, match=r"fault-net\.py:build") as error_info:
        build_module(f"{source}:Configured", arguments)
    assert "model_arg" not in str(error_info.value)
    function = str(error_info.value).split("\n\n")[-1].replace("...", "Namespace(width=6)")
    source.write_text(source.read_text() + function)
    assert build_module(f"{source}:build").fc.in_features == 6


def test_safetensors_load_with_positional_and_keyword_arguments(source, original, tmp_path):
    safetensors.torch.save_file(original.state_dict(), tmp_path / "w.safetensors")
    assert_same_weights(
        load_model(tmp_path / "w.safetensors", f"{source}:Net", ["6", "classes=4", "name=a b"]), original
    )


@pytest.mark.parametrize(("word", "expected"), [("false", False), ("FALSE", False), ("True", True)])
def test_boolean_argument_is_case_insensitive(word, expected, tmp_path):
    (tmp_path / "layer.py").write_text("from torch.nn import Linear")
    assert (build_module(f"{tmp_path}/layer.py:Linear", ["2", "2", f"bias={word}"]).bias is not None) == expected


def test_model_is_imported_from_package_that_reexports_it(tmp_path):
    (package := tmp_path / "models").mkdir()
    (package / "__init__.py").write_text("from .net import Net")
    (package / "layers.py").write_text(STEM_SOURCE)
    (package / "net.py").write_text(SOURCE.replace("from neighbor", "from .layers"))
    assert build_module(f"{package}/net.py:Net", ["5"]).fc.in_features == 5
    assert "models" not in sys.modules


def test_gpu_checkpoint_loads_on_cpu(source, original, tmp_path):
    torch.save(original.state_dict(), tmp_path / "cpu.pth")
    with zipfile.ZipFile(tmp_path / "cpu.pth") as old, zipfile.ZipFile(tmp_path / "gpu.pth", "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0"))
    assert b"cuda:0" in (tmp_path / "gpu.pth").read_bytes()
    assert_same_weights(load_model(tmp_path / "gpu.pth", f"{source}:make"), original)


def test_pickle_runs_no_code_without_trust(source, original, tmp_path):
    class FileCreator:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"state_dict": original.state_dict(), "extra": FileCreator()}, tmp_path / "w.pth")
    with pytest.raises(InputError, match=r"can run code.*trust=True.*state_dict"):
        load_model(tmp_path / "w.pth", f"{source}:make")
    assert not (tmp_path / "ran").exists()


def test_module_pickled_by_script_loads_only_with_trust(source):
    subprocess.run([sys.executable, source], cwd=source.parent, check=True)
    with pytest.raises(InputError, match="trust=True"):
        load_model(source.parent / "module.pt", f"{source}:Net")
    with pytest.raises(InputError, match="needs its source"):
        load_model(source.parent / "module.pt", None, trust=True)
    assert load_model(source.parent / "module.pt", f"{source}:Net", trust=True).fc.out_features == 4


@pytest.mark.parametrize("batch", [None, ({0: torch.export.Dim("batch")},)], ids=["fixed batch", "dynamic batch"])
def test_exported_program_loads_only_with_trust(batch, original, tmp_path):
    program = torch.export.export(original, (torch.zeros(2, 1, zoo.WINDOW),), dynamic_shapes=batch)
    torch.export.save(program, tmp_path / "m.pt2")
    with pytest.raises(InputError, match="trust=True"):
        load_model(tmp_path / "m.pt2", None)
    teacher, _, preprocessor, windows = zoo.capture_teacher(load_model(tmp_path / "m.pt2", None, trust=True))
    assert_close(predict(teacher.graph(), windows), original(*preprocessor(windows)).detach())


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("Net", ["6"], r"fc.weight is \(4, 6\) in the file and \(2, 6\) in the model"),
        ("Net", [], "model_arg"),
        ("Nett", [], "defines no Nett. It defines: Net, make"),
    ],
)
def test_model_mismatch_error_names_cause(name, arguments, message, source, original, tmp_path):
    torch.save(original.state_dict(), tmp_path / "w.pth")
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "w.pth", f"{source}:{name}", arguments)


def test_missing_weights_and_damaged_files_are_rejected(source, original, tmp_path):
    path = tmp_path / "w.pth"
    torch.save({key: value for key, value in original.state_dict().items() if key != "fc.bias"}, path)
    with pytest.raises(InputError, match=r"fc\.bias is missing"):
        load_model(path, f"{source}:make")
    for content in (path.read_bytes()[:900], b"", b"hello"):
        path.write_bytes(content)
        with pytest.raises(InputError, match="damaged"):
            load_model(path, f"{source}:make")


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_inference_copy_leaves_original_in_training_mode():
    model = torch.nn.DataParallel(torch.nn.utils.weight_norm(torch.nn.Conv1d(1, 2, 3)).double())
    clone = copy_for_inference(model)
    assert model.module.training
    assert model.module.bias.dtype == torch.float64
    assert not clone.training
    assert clone(torch.zeros(1, 1, 3)).dtype == torch.float32
