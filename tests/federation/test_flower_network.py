"""The commands of docs/flower.md, on loopback: a real SuperLink and SuperNodes, with TLS and node keys."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import edgediag
from edgediag.compression.settings import Settings
from tests import tones
from tests.federation.flower_sites import compute_accuracy, write_sites

ROOT = Path(__file__).parents[2]
CODE_BLOCKS = re.findall(r"```\w+\n(.*?)```", (ROOT / "docs/flower.md").read_text(), re.DOTALL)
TIMEOUT_SECONDS = 600  # only a failure takes this long
# Prints a site's memory use before training, so that a budget can be set just above it.
IDLE_MEMORY_SCRIPT = """
import flwr.supernode.cli, torch, edgediag.federation.flower.site as site
torch.optim.AdamW([torch.zeros(1, requires_grad=True)], fused=True)
print(site.measure_idle_mb())
"""


def find_code_block(substring):
    (block,) = (block for block in CODE_BLOCKS if substring in block)
    return block


def find_free_ports(count):
    with contextlib.ExitStack() as stack:
        return [str(stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]) for _ in range(count)]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(port))) == 0


class Job:
    """A shell command that runs in a separate process group, which includes its child processes."""

    def __init__(self, command, log, environment):
        self.log = log
        with log.open("w") as stream:
            self.process = subprocess.Popen(
                ["bash", "-ec", find_code_block("export FLWR") + command],
                cwd=log.parent,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=stream,
                stderr=stream,
                start_new_session=True,
            )

    @property
    def output(self):
        return self.log.read_text()

    def wait_until(self, condition):
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            has_ended = self.process.poll() is not None or time.monotonic() > deadline
            if condition():
                return
            assert not has_ended, self.output
            time.sleep(0.1)

    def wait_for_exit(self, succeeds=True):
        assert (self.process.wait(TIMEOUT_SECONDS) == 0) == succeeds, self.output
        return self.output

    def send_signal(self, signal_number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal_number)


@pytest.fixture
def start(tmp_path):
    pytest.importorskip("flwr", reason="the flower extra is not installed")
    if missing := [tool for tool in ("bash", "openssl", "ssh-keygen") if not shutil.which(tool)]:
        pytest.skip(f"{missing[0]} is not installed")
    environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")} | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PYTHONPATH": str(ROOT),
        "PYTHONUNBUFFERED": "1",
        "OMP_NUM_THREADS": "1",
        "FLWR_HOME": str(tmp_path / "home"),
        "SERVER": "localhost",
    }
    jobs = []

    def start_job(name, command, **variables):
        jobs.append(Job(command, tmp_path / f"{name}.log", environment | variables))
        return jobs[-1]

    yield start_job
    for job in jobs:
        job.send_signal(signal.SIGKILL)
        job.process.wait()


def test_both_federations_run_on_real_superlink_and_tolerate_node_shutdown(start, tmp_path, monkeypatch):
    sites = write_sites(tmp_path)
    link_port, proxy_port, *node_ports = find_free_ports(6)
    has_proxy = shutil.which("nginx") is not None

    def substitute_ports(text):
        return re.sub("8000|8443", lambda port: proxy_port if port[0] == "8443" and has_proxy else link_port, text)

    proxy_config = shutil.copytree(ROOT / "examples/flower", tmp_path / "app") / "nginx.conf"
    proxy_config.write_text(substitute_ports(proxy_config.read_text()))
    connection = find_code_block("[superlink.plant]").replace("/path/to", str(tmp_path))
    (tmp_path / "home").mkdir()
    (tmp_path / "home/config.toml").write_text(
        substitute_ports(connection + connection.replace("plant", "outside").replace("8000", "8443"))
    )
    start("certificates", find_code_block("openssl")).wait_for_exit()
    link = start("link", substitute_ports(find_code_block("flower-superlink")))
    idle = start("idle", f"{sys.executable} -c '{IDLE_MEMORY_SCRIPT}'")
    for name in (*sites, "stranger"):
        start(f"key-{name}", find_code_block("ssh-keygen").replace("north", name)).wait_for_exit()
    link.wait_until(lambda: is_listening(link_port))
    if has_proxy:
        start("proxy", find_code_block("nginx -p")).wait_until(lambda: is_listening(proxy_port))
    register = find_code_block("supernode register")
    for job in [start(f"register-{name}", register.replace("north", name)) for name in sites]:
        job.wait_for_exit()
    if has_proxy:
        through_proxy = register.replace("north", "stranger").replace("plant", "outside")
        assert "403" in start("outside", through_proxy).wait_for_exit(succeeds=False)

    sites["north"]["memory-budget"] = round(float(idle.wait_for_exit().split()[-1])) + 175
    nodes = {}
    for (name, config), port in zip((sites | {"stranger": sites["north"]}).items(), node_ports, strict=True):
        command = (
            substitute_ports(find_code_block("flower-supernode"))
            .replace("9094", port)
            .replace("north.key", f"{name}.key")
        )
        pairs = " ".join(f'{key}="{value}"' for key, value in config.items())
        home = str(tmp_path / f"home-{name}")
        nodes[name] = start(name, "exec " + re.sub("'name=.*'", f"'{pairs}'", command), FLWR_HOME=home)

    def run(federation, site_count, settings):
        command = find_code_block(f"federation='{federation}'").replace("sites=3", f"sites={site_count}").rstrip()
        return start(federation, f'{command} --run-config "timeout={TIMEOUT_SECONDS} {settings}"')

    job = run("relation", 3, f"window={tones.WINDOW} width=32 steps=40 batch-size=16")
    refusal = nodes["stranger"].wait_for_exit(succeeds=False)
    assert "Failed to initialize the connection" in refusal
    assert "SuperNode ID" not in refusal
    # SIGTERM takes a node off the node list at once. After SIGKILL, the test would wait for its heartbeat to expire.
    job.wait_until(lambda: "Receiving: train.knowledge" in nodes["south"].output)
    nodes["south"].send_signal(signal.SIGTERM)
    log = job.wait_for_exit()
    assert re.search(r"south \(node \d+\) is left out\. It is offline", log), log
    assert re.search(r"Round 1 is saved, from north \(node \d+\), west \(node \d+\)\.", log), log
    assert compute_accuracy(tmp_path / "relation.safetensors") > 0.95

    # At this batch size, the whole network does not fit north's budget.
    job = run("blockwise", 2, "start='$PWD/relation.safetensors' sweeps=1 local-steps=2 batch-size=1024")
    job.wait_until(lambda: nodes["west"].output.count("Receiving: train.update") == 2)
    nodes["west"].send_signal(signal.SIGTERM)
    log = job.wait_for_exit()
    rounds = re.findall(r"Round \d+ is saved, from (.*)", log)
    assert len(rounds) > 1, log
    assert "west" in rounds[0], log
    assert "west" not in rounds[-1], log
    assert all("north" in names for names in rounds), log
    assert "over its budget" not in log, log
    assert re.search(r"west \(node \d+\) is left out\. It is offline", log), log
    assert "within the timeout" not in log, log

    for service in (nodes["north"], link):  # their polling takes CPU time from compress
        service.send_signal(signal.SIGKILL)
    monkeypatch.setattr(Settings, "effort_factor", 0.05)
    teacher = edgediag.load_teacher(tmp_path / "blockwise.safetensors")
    bundle = edgediag.compress(teacher, tmp_path / "common", out=tmp_path / "bundle", progress=False)
    assert list(bundle.manifest.modes) == ["vibration+acoustic", "vibration", "acoustic"]
