import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from edgediag.backends import sysfs
from edgediag.profiling import profiles
from edgediag.profiling.memory import Memory
from tests.stand_ins import driver, machines

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def library_cache(tmp_path_factory):
    """No test touches the user's own cache, and all share the native backend's libraries, which are slow to build."""
    base = tmp_path_factory.getbasetemp()
    directory = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "shared-cache"
    (directory / "native").mkdir(parents=True, exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EDGEDIAG_CACHE", str(directory))
        yield directory / "native"


@pytest.fixture(autouse=True)
def engine_cache(tmp_path_factory, library_cache, monkeypatch) -> Path:
    """Each test has its own."""
    directory = tmp_path_factory.mktemp("cache")
    (directory / "native").symlink_to(library_cache)
    monkeypatch.setenv("EDGEDIAG_CACHE", str(directory))
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "triton"))
    return directory / "engines"


@pytest.fixture(scope="module")
def each_model_captured_once():
    """Capturing is much of a small job's time."""
    from tests.speedups import capture_with_cache  # late, since it imports torch

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("edgediag.importers.teacher.capture_trainable", capture_with_cache)
        yield


@pytest.fixture
def gpu_machine(monkeypatch):
    """Call it to put stand-ins for CUDA, NVML and one version of TensorRT in the place of the real modules."""
    return lambda *version: machines.install(lambda *item: monkeypatch.setitem(sys.modules, *item), *version)


@pytest.fixture
def interpreting_machine(gpu_machine, monkeypatch):
    """Call it for the same, with the cuda backend: its kernels run in Triton's interpreter."""

    def install():
        pytest.importorskip("triton")
        machine = gpu_machine()
        monkeypatch.setitem(sys.modules, "cuda.bindings.driver", driver.Driver(machine.cuda))
        monkeypatch.setattr("edgediag.backends.cuda.compiler.compile_launch", driver.serialize_launch)
        return machine

    return install


@pytest.fixture
def board(tmp_path, monkeypatch):
    """Call it to put one board's files in the place of this machine's. It returns their root."""
    monkeypatch.setattr(sysfs, "ROOT", tmp_path / "root")
    return lambda files: machines.write_files(sysfs.ROOT, files)


@pytest.fixture
def no_child_processes(monkeypatch):
    monkeypatch.setattr(profiles, "measure_memory", lambda *_: Memory(50.0))


@pytest.fixture(scope="session")
def shared() -> Path:
    """The folder of real recordings and teachers, which is not part of the repository."""
    directory = Path(os.environ.get("EDGEDIAG_DATA", Path(__file__).parents[2] / "shared"))
    if not directory.is_dir():
        pytest.skip(f"no real recordings at {directory}: set EDGEDIAG_DATA to their folder")
    return directory
