"""Every install command of the manual and of the messages resolves for its platform, at the package index."""

import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from email import message_from_bytes
from pathlib import Path
from zipfile import ZipFile

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

from tests.cli.runner import make_frames, write_wav
from tests.readers import savers
from tests.tiny_bundle import CLASSES, write_tiny_bundle

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "install.md").read_text()
COMMAND = re.compile(r"pip install ('[^']+'|[\w./-]+)")
X86, ARM = ("x86_64-manylinux_2_28", "3.10"), ("aarch64-manylinux_2_28", "3.10")
PYTHON_VERSION = (ROOT / ".python-version").read_text().strip()
NEWER = [
    ("x86_64-manylinux_2_39", PYTHON_VERSION),
    ("aarch64-manylinux_2_36", "3.11"),
]  # the latter: Raspberry Pi OS 12
INTEL_MAC = ("x86_64-apple-darwin", "3.12")
# The platforms and Python versions of each row of the page's tables, by how the row starts.
ROWS = {
    "Linux on x86-64": [("x86_64-manylinux_2_28", PYTHON_VERSION)],
    "Linux on 64-bit Arm": [ARM, NEWER[1], ("aarch64-manylinux_2_39", PYTHON_VERSION)],
    "macOS 14 or later on Apple": [("aarch64-apple-darwin", PYTHON_VERSION)],
    "macOS 14 or later on Intel": [INTEL_MAC],
    "Windows": [("x86_64-pc-windows-msvc", PYTHON_VERSION)],
    "Any of these": [X86, ("aarch64-apple-darwin", "3.12"), ("x86_64-pc-windows-msvc", "3.13")],
    "x86-64 with": [("x86_64-manylinux_2_35", "3.10"), NEWER[0]],
    "Jetson with JetPack 7": [("aarch64-manylinux_2_39", "3.12")],
    "Jetson with JetPack 6": [("aarch64-manylinux_2_35", "3.10")],
    "a [Flower]": NEWER[:1],
    "the same on Python 3.11": NEWER[1:],
    "[`monitor`]": [X86, ARM],
    "a C compiler": NEWER,
}
TRAINING_ONLY = {"torch", "onnxscript", "safetensors"}


@pytest.fixture(scope="module", autouse=True)
def pip_index(tmp_path_factory):
    """uv does not read pip's settings. Its pages are kept as long as PyPI's are, since a mirror may not say so."""
    (config := tmp_path_factory.mktemp("uv") / "uv.toml").write_text(
        f"[[index]]\nurl = '{os.environ.get('PIP_INDEX_URL', 'https://pypi.org/simple')}'\ndefault = true\n"
        "cache-control = { api = 'max-age=600', files = 'max-age=365000000, immutable' }\n"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("UV_CONFIG_FILE", str(config))
        yield


def run_uv(*arguments, stdin=""):
    settings = {"MACOSX_DEPLOYMENT_TARGET": "14.0", "UV_SYSTEM_CERTS": "1", **os.environ}
    command = [sys.executable, "-m", "uv", *map(str, arguments), "--quiet", "--no-python-downloads"]
    return subprocess.run(command, input=stdin, env=settings, capture_output=True, text=True)


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    built = {}
    for project in (".", "./device"):
        result = run_uv("build", "--wheel", ROOT / project, "--out-dir", directory := tmp_path_factory.mktemp("wheel"))
        assert result.returncode == 0, result.stderr
        with ZipFile(next(directory.glob("*.whl"))) as wheel:
            built[project] = {name: wheel.read(name) for name in wheel.namelist()}
    return built


def read_metadata(wheels, project):
    return message_from_bytes(next(text for name, text in wheels[project].items() if name.endswith("/METADATA")))


def list_requirements(wheels, argument):
    """What one argument of `pip install` asks for."""
    project, _, extras = argument.removesuffix("]").partition("[")
    if project not in wheels:
        return [argument]
    metadata = read_metadata(wheels, project)
    selected_extras = extras.split(",") if extras else []
    assert set(selected_extras) <= set(metadata.get_all("Provides-Extra")), (
        f"{argument} names an extra that does not exist"
    )
    lines = metadata.get_all("Requires-Dist")
    for extra in selected_extras:
        lines = [line.replace(f"extra == '{extra}'", "os_name != ''") for line in lines]
    # TensorRT itself is a source package that downloads from NVIDIA. Its bindings are wheels of the same releases.
    return [re.sub(r"^tensorrt-cu\d+", r"\g<0>-bindings", line) for line in lines if "extra ==" not in line]


def resolve(wheels, command, platform):
    """The version of each package that the command installs, or why there is none."""
    lines = [line for argument in shlex.split(command) for line in list_requirements(wheels, argument)]
    target = "--python-platform", platform[0], "--python-version", platform[1]
    options = "--only-binary", ":all:", "--no-binary", "nptdms", "--no-annotate", "--no-header"  # npTDMS is pure Python
    result = run_uv("pip", "compile", "-", *target, *options, stdin="\n".join(lines))
    return result.stderr if result.returncode else dict(line.split("==") for line in result.stdout.split())


def list_table_commands():
    for row in re.findall(r"^\| (.*pip install.*)$", PAGE, re.MULTILINE):
        (name,) = (name for name in ROWS if row.startswith(name))
        yield from ((row, command, platform) for command in COMMAND.findall(row) for platform in ROWS[name])


def test_documented_commands_resolve_and_only_training_installs_include_torch(wheels):
    cases = list(list_table_commands())
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda case: resolve(wheels, *case[1:]), cases))
    for (row, command, platform), versions in zip(cases, results, strict=True):
        assert isinstance(versions, dict), f"{command} on {platform}: {versions}"
        is_for_training = command == "." or "compress" in command
        assert TRAINING_ONLY & versions.keys() == (TRAINING_ONLY if is_for_training else set()), command
        metadata = read_metadata(wheels, "./device" if "./device" in command else ".")
        assert platform[1] in SpecifierSet(metadata["Requires-Python"]), f"{command} on {platform}"
        if re.match("x86-64 with|Jetson", row):
            driver = "12" if re.search("CUDA 12|JetPack 6", row) else "13"
            assert versions["cuda-bindings"].startswith(driver), f"{command} on {platform}"
    assert "torch" in resolve(wheels, ".", INTEL_MAC)  # the reason why it does not resolve


def test_install_commands_outside_the_tables_resolve(wheels):
    files = [
        *ROOT.glob("*.md"),
        *(path for top in ("docs", "examples", "models") for path in ROOT.glob(f"{top}/**/*.md")),
    ]
    files += ROOT.glob("edgediag/**/*.py")
    commands = {command.rstrip(".") or "." for file in files for command in COMMAND.findall(file.read_text())}
    others = commands - {command for _, command, _ in list_table_commands()}
    assert not [command for command in others if command.lstrip("'").startswith(".")]
    for platform in (X86, ARM):
        versions = resolve(wheels, " ".join(others), platform)
        assert isinstance(versions, dict), versions
        assert {Requirement(name).name for name in shlex.split(" ".join(others))} <= versions.keys()


def test_device_wheel_has_the_same_files_and_entry_point(wheels):
    def select_installed_files(wheel):
        return {name: text for name, text in wheel.items() if not re.search("LICENSE|METADATA|RECORD", name)}

    assert select_installed_files(wheels["./device"]) == select_installed_files(wheels["."])


@pytest.fixture(scope="module")
def jetpack_environment(tmp_path_factory):
    """The bin directory of an environment with ./device, and JetPack 6's Python, NumPy and ONNX Runtime versions."""
    search = subprocess.run(["sh", ROOT / "scripts" / "find-python", "3.10"], capture_output=True, text=True)
    if search.returncode:
        pytest.skip(search.stderr.strip())
    environment = tmp_path_factory.mktemp("jetpack")
    packages = f"{ROOT / 'device'}[monitor]", "numpy==1.26.4", "onnxruntime==1.23.*"
    for arguments in (
        ("venv", "--no-project", "--python", search.stdout.strip(), environment),
        ("pip", "install", "--python", environment, "--reinstall-package", "edgediag", *packages),
    ):
        result = run_uv(*arguments)
        assert result.returncode == 0, result.stderr
    return environment / "bin"


def run_isolated(*command):
    """Return the stdout of `command`, run where it cannot import the checkout."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=command[0].parent, env=variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_device_modules_import_on_python_3_10(jetpack_environment):
    program = """
import compileall, importlib, pkgutil, edgediag
assert compileall.compile_dir(edgediag.__path__[0], quiet=1)
for module in pkgutil.walk_packages(edgediag.__path__, "edgediag.", onerror=lambda name: None):
    try:
        importlib.import_module(module.name)
        print(module.name)
    except ModuleNotFoundError as error:
        assert error.name in {"torch", "safetensors", "onnxscript", "onnx_ir", "flwr", "triton", "cuda"}, error
"""
    modules = run_isolated(jetpack_environment / "python", "-c", program).split()
    assert {"edgediag.monitor.service", "edgediag.baseline.job", "edgediag.cli.app"} <= set(modules)


@pytest.mark.parametrize("backend", ["native", "onnxruntime"])
def test_a_bundle_diagnoses_on_python_3_10(backend, jetpack_environment, tmp_path):
    bundle = write_tiny_bundle(tmp_path / "edge").path
    recordings = [write_wav(tmp_path / f"{label}.wav", make_frames(*[label] * 3)) for label in CLASSES]
    stdout = run_isolated(
        jetpack_environment / "edgediag", "infer", bundle, *recordings, "--backend", backend, "--json"
    )
    assert tuple(json.loads(line)["label"] for line in stdout.splitlines()) == CLASSES


@pytest.mark.parametrize("name", ["responses.uff", "sheets.xlsx", "struct.mat"])
def test_the_older_reader_libraries_of_python_3_10_give_the_same_samples(name, jetpack_environment, tmp_path):
    savers.SAVERS[name](path := tmp_path / name)
    program = f"""
from pathlib import Path
from edgediag.readers.reading import read_recordings
from edgediag.spec.modalities import parse_modalities
(recording,) = read_recordings(Path({str(path)!r}), parse_modalities(["vibration=0", "acoustic=1"]))
print([signal[0].tolist() for signal in recording.signals.values()])
"""
    samples = json.loads(run_isolated(jetpack_environment / "python", "-c", program))
    assert samples == savers.SIGNAL.tolist()
