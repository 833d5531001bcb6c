"""Simulated machines: a PC with a GPU as stand-in modules, and several boards as their sysfs files."""

import os
from types import SimpleNamespace

from tests.stand_ins.cuda import Cuda
from tests.stand_ins.tensorrt import make_tensorrt


class NvmlError(Exception):
    pass


def make_nvml():
    """Return `pynvml` for two GPUs. Only the second, which CUDA uses, supports queries, and it has no power limit."""

    def make_query(value):
        def get_value(device, *_):
            if device != "second" or value is None:
                raise NvmlError
            return value

        return get_value

    processes = [SimpleNamespace(pid=pid, usedGpuMemory=mib * 2**20) for pid, mib in ((-1, 999), (os.getpid(), 120))]
    return SimpleNamespace(
        NVMLError=NvmlError,
        NVML_TEMPERATURE_GPU=0,
        NVML_CLOCK_SM=1,
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=["first", "second"].__getitem__,
        nvmlDeviceGetHandleByPciBusId={b"0000:02:00.0": "second"}.__getitem__,
        nvmlDeviceGetEnforcedPowerLimit=make_query(None),
        nvmlDeviceGetTemperature=make_query(61),
        nvmlDeviceGetClockInfo=make_query(1980),
        nvmlDeviceGetPowerUsage=make_query(45_000),
        nvmlDeviceGetComputeRunningProcesses=make_query(processes),
    )


def install(put_module, version="10.3.0"):
    machine = SimpleNamespace(cuda=(cuda := Cuda()), trt=make_tensorrt(version, cuda), nvml=make_nvml())
    for name, module in (("cuda.bindings.runtime", cuda), ("tensorrt", machine.trt), ("pynvml", machine.nvml)):
        put_module(name, module)
    put_module("cuda.bindings.driver", None)  # so the cuda backend is absent, unless a test brings it in
    return machine


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n" if "\0" not in str(text) else text)
    return root


def make_rail_files(chip, **milliamperes):
    """Return an INA3221's files: each rail at 5 V, and channel 7, which is their sum and not a rail."""
    directory = f"sys/bus/i2c/drivers/ina3221/{chip}"
    files = {f"{directory}/in7_label": "Sum of shunt voltages", f"{directory}/in7_input": 9999}
    for channel, (label, current) in enumerate(milliamperes.items(), 1):
        values = {f"in{channel}_label": label, f"in{channel}_input": 5000, f"curr{channel}_input": current}
        files |= {f"{directory}/{name}": value for name, value in values.items()}
    return files


def make_clock_files(directory, *hertz):
    return {
        f"sys/class/devfreq/{directory}/{name}_freq": frequency
        for name, frequency in zip(("cur", "min", "max"), hertz, strict=True)
    }


def make_thermal_zone_files(**millidegrees):
    return {
        f"sys/class/thermal/thermal_zone{index}/{name}": value
        for index, (zone, degrees) in enumerate(millidegrees.items())
        for name, value in (("type", f"{zone}-thermal"), ("temp", degrees))
    }


ORIN_NANO = {
    "sys/firmware/devicetree/base/model": "NVIDIA Jetson Orin Nano Developer Kit\0",
    "proc/device-tree/compatible": "nvidia,p3768-0000+p3767-0005\0nvidia,p3767-0005\0nvidia,tegra234\0",
    "etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 1, BOARD: generic, EABI: aarch64",
    "var/lib/nvpmodel/status": "pmode:0002 fmode:quiet",
    "etc/nvpmodel.conf": "# < POWER_MODEL ID=2 NAME=example >\n< POWER_MODEL ID=0 NAME=15W >\n"
    "< POWER_MODEL ID=2 NAME=MAXN_SUPER >",
    "sys/devices/system/cpu/cpufreq/policy0/scaling_cur_freq": 729_600,
    "sys/devices/system/cpu/cpufreq/policy4/scaling_cur_freq": 1_728_000,
    "sys/kernel/debug/nvmap/iovmm/clients": "CLIENT  PROCESS  PID  SIZE\nuser  python  412  51200K\n"
    "user  Xorg  1412  2048K\ntotal  53248K",
    **make_clock_files("17000000.gpu", 306_000_000, 306_000_000, 1_020_000_000),
    **make_thermal_zone_files(cpu=47_500, gpu=49_000, cv0="", cv1=-256_000),
    **make_rail_files("1-0040/hwmon/hwmon3", VDD_IN=1400, VDD_CPU_GPU_CV=300, VDD_SOC=280),
}
AGX_ORIN = {
    "proc/device-tree/compatible": "nvidia,p3737-0000+p3701-0005\0nvidia,p3701-0005\0nvidia,tegra234\0",
    "var/lib/nvpmodel/status": "pmode:0000",
    **make_clock_files("17000000.gpu", *[1_300_500_000] * 3),
    **make_rail_files("1-0040/hwmon/hwmon1", VDD_GPU_SOC=600, VDD_CPU_CV=200, VIN_SYS_5V0=1000),
    **make_rail_files("1-0041/hwmon/hwmon2", NC=0, VDDQ_VDD2_1V8AO=150),
}
RASPBERRY_PI = {
    "sys/firmware/devicetree/base/model": "Raspberry Pi 5 Model B\0",
    "proc/device-tree/compatible": "raspberrypi,5-model-b\0brcm,bcm2712\0",
    **make_thermal_zone_files(cpu=55_100),
}
