"""The cuda backend's plans, compiled kernels and errors. tests/gpu checks its numerical results."""

import gc
import re
import subprocess
import sys

import onnx
import pytest

from edgediag import Diagnoser, InputError
from edgediag.backends.graph_runner import compute_tensor_offsets
from edgediag.backends.registry import CUDA
from edgediag.compiler.plan import plan_model
from edgediag.compiler.steps import MatMul
from edgediag.compiler.triton.schedule import CAPABILITIES, build_schedule
from edgediag.profiling.job import profile_bundle
from tests import students
from tests.cli.runner import make_frames, run_cli, write_dataset, write_wav
from tests.stand_ins.cuda import Status
from tests.tiny_bundle import VIBRATION, make_tone_model, write_tiny_bundle

UNSET_PROFILE_OPTIONS = dict.fromkeys(("precision", "target", "load_data"))


def schedule_model(model):
    plan = plan_model(model, CAPABILITIES)
    return build_schedule(plan, compute_tensor_offsets(plan.sizes)[0])


def append_node(model, op, *inputs, **attributes):
    proto = onnx.load_from_string(model)
    proto.graph.node[-1].output[0] = "before"
    proto.graph.node.append(onnx.helper.make_node(op, ["before", *inputs], ["logits"], **attributes))
    return proto.SerializeToString()


@pytest.mark.parametrize(("kind", "steps"), [("two_branches", 6), ("se_resnet", 8), ("wide_kernel", 5)])
def test_small_student_is_one_launch_of_fused_steps(kind, steps):
    (launch,) = schedule_model(students.export_student(kind, features=False)).launches
    assert (launch.block_count, len(launch.jobs)) == (1, steps)


def test_parallel_wide_branches_share_one_launch():
    launches = schedule_model(students.export_student("wide_branches", features=False)).launches
    multi_block_launches = [[type(job.step) for job in launch.jobs] for launch in launches if launch.block_count > 1]
    assert [operators.count(MatMul) for operators in multi_block_launches] == [2, 1]


@pytest.mark.parametrize(("kind", "architecture"), [("two_branches", 90), ("wide_branches", 87), ("all_the_rest", 90)])
def test_kernels_compile_within_register_and_shared_memory_limits(kind, architecture, tmp_path):
    """Triton's interpreter accepts code that its compiler rejects, so the kernels are compiled too."""
    triton = pytest.importorskip("triton")
    from edgediag.backends.cuda.compiler import compile_launch

    for launch in schedule_model(students.export_student(kind)).launches:
        binary = compile_launch(launch, architecture)
        (file := tmp_path / "kernel.cubin").write_bytes(binary.cubin)
        listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file], text=True)
        assert f"Function {binary.name}:" in listing
        assert " STACK:0 " in listing  # no register is spilled
        assert binary.shared_bytes <= 48 * 1024  # more would need an opt-in at launch
        code = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, file], text=True)
        assert code.count("//----- nvinfo : EIATTR_KPARAM_INFO") == binary.parameter_count
        assert not re.search(r"LDG\S*CONSTANT", code)  # such a load may not see the same launch's stores


def test_unsupported_operator_is_rejected_by_name():
    with pytest.raises(InputError, match=r"no kernel for Softsign\. Use `backend='onnxruntime'`"):
        schedule_model(append_node(make_tone_model(1), "Softsign"))


def test_truncated_onnx_file_is_rejected():
    with pytest.raises(InputError, match="no valid ONNX file"):
        schedule_model(make_tone_model(1)[:200])


def test_student_is_rejected_if_probe_logits_differ(interpreting_machine, tmp_path):
    interpreting_machine()
    mismatched_files = {"vibration.fp32.onnx": make_tone_model(1, gain=500)}
    bundle = write_tiny_bundle(tmp_path / "edge", lambda _, files: files.update(mismatched_files), sensors=[VIBRATION])
    with pytest.raises(InputError, match="off the stored ones"):
        Diagnoser(bundle.path, "cuda")


def test_student_runs_when_teacher_has_unsupported_operator(
    interpreting_machine, tmp_path, no_child_processes, monkeypatch
):
    interpreting_machine()
    monkeypatch.setattr("edgediag.profiling.job.find_meters", lambda _: None)
    teacher = {"teacher/vibration.onnx": append_node(make_tone_model(1), "Softsign")}
    bundle = write_tiny_bundle(tmp_path / "edge", lambda _, files: files.update(teacher), sensors=[VIBRATION]).path
    options = "--backend", "cuda", "--data", write_dataset(tmp_path / "data"), "--hop", 1000, "--json"
    outcome = run_cli("evaluate", bundle, *options)
    scores = outcome.report["modes"]["vibration"]
    assert (scores["accuracy"], scores["teacher"]["accuracy"]) == (1, 1)
    assert "the CPU's" in outcome.stderr
    with pytest.warns(UserWarning, match="not timed"):
        report = profile_bundle(bundle, backend="cuda", warmup=0, runs=1, threads=1, scale=1, **UNSET_PROFILE_OPTIONS)
    mode_profile = report.modes["vibration"]
    assert mode_profile.latency_ms
    assert mode_profile.teacher.latency_ms is None
    assert "Softsign" in mode_profile.teacher.not_timed
    assert re.fullmatch(r"Triton \S+, 1 launch", mode_profile.engine.description)


def test_infer_releases_all_gpu_resources(interpreting_machine, tmp_path):
    cuda = interpreting_machine().cuda
    bundle, file = write_tiny_bundle(tmp_path / "edge", sensors=[VIBRATION]).path, tmp_path / "run.wav"
    outcome = run_cli("infer", bundle, write_wav(file, make_frames("rotor")[:, :1]), "--backend", "cuda", "--json")
    assert [line["label"] for line in outcome.lines] == ["rotor"]
    gc.collect()
    assert not cuda.allocations


@pytest.mark.parametrize("missing", ["triton", "onnx", "cuda.bindings.runtime", "driver"])
def test_unavailable_backend_names_missing_dependency(missing, interpreting_machine, monkeypatch):
    machine = interpreting_machine()
    if missing == "driver":
        machine.cuda.status = Status.cudaErrorInsufficientDriver
    else:
        monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(InputError, match=rf"(?is){missing}.*pip install '\./device\[cuda\]'"):
        CUDA.create_loader(1)


def test_compute_capability_below_8_is_rejected(interpreting_machine):
    interpreting_machine().cuda.major = 7
    with pytest.raises(InputError, match=r"needs compute capability 8\.0"):
        CUDA.create_loader(1)


def test_cpu_backend_does_not_import_triton_nor_kernels_torch(tmp_path):
    pytest.importorskip("triton")
    script = (
        "import sys, edgediag.profiling.job; edgediag.Diagnoser(sys.argv[1]); print('triton' in sys.modules);"
        "import edgediag.backends.cuda.compiler, edgediag.compiler.plan; print('torch' in sys.modules)"
    )
    command = [sys.executable, "-c", script, write_tiny_bundle(tmp_path / "edge").path]
    assert subprocess.check_output(command, text=True).split() == ["False", "False"]
