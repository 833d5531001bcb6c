"""The hardware and software description that accompanies a profile. Values that cannot be read are None."""

import platform
import re

import psutil
from msgspec import Struct

from edgediag.backends import sysfs
from edgediag.backends.onnxruntime import get_onnxruntime_version


class Machine(Struct, frozen=True):
    board: str | None
    l4t: str | None  # a Jetson's Linux for Tegra release
    processor: str
    architecture: str
    cores: int | None  # logical cores
    memory_mib: int
    system: str
    python: str
    onnxruntime: str


def describe_machine() -> Machine:
    model_name_match = re.search(r"^model name\s*:\s*(.+)$", sysfs.read_text("proc/cpuinfo"), re.MULTILINE)
    return Machine(
        board=sysfs.read_text("sys/firmware/devicetree/base/model") or None,
        l4t=sysfs.read_l4t_release(),
        processor=model_name_match[1] if model_name_match else platform.processor() or platform.machine(),
        architecture=platform.machine(),
        cores=psutil.cpu_count(),
        memory_mib=psutil.virtual_memory().total // 2**20,
        system=f"{platform.system()} {platform.release()}",
        python=platform.python_version(),
        onnxruntime=get_onnxruntime_version(),
    )
