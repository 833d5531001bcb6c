"""Power, clock and temperature readings of a Jetson or a similar board, from Linux's sysfs."""

import re

from edgediag.backends import sysfs
from edgediag.profiling.meters import Conditions

# The rails that sum to the board's input power: one on Orin Nano and NX, and three on AGX Orin.
# AGX Orin's other rails are included in these three.
_INPUT_RAIL_SETS = (["VDD_IN"], ["VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0"])


class Board:
    """The `Meters` of an embedded board."""

    power_scope = "board"

    def read_conditions(self) -> Conditions:
        gpu = next(
            iter(sysfs.find_paths("sys/class/devfreq/*.gpu") + sysfs.find_paths("sys/class/devfreq/gpu-gpc-0")), None
        )
        current_mhz, min_mhz, max_mhz = (
            sysfs.read_number(gpu / f"{name}_freq", 1e6) if gpu else None for name in ("cur", "min", "max")
        )
        zones = sysfs.find_paths("sys/class/thermal/thermal_zone*")
        temperatures = {sysfs.read_text(zone / "type"): sysfs.read_number(zone / "temp", 1000) for zone in zones}
        policies = sysfs.find_paths("sys/devices/system/cpu/cpufreq/policy*/scaling_cur_freq")
        return Conditions(
            power_mode=_read_power_mode(),
            cpu_clock_mhz=max(filter(None, (sysfs.read_number(file, 1000) for file in policies)), default=None),
            gpu_clock_mhz=current_mhz,
            gpu_clock_pinned=min_mhz == max_mhz if min_mhz and max_mhz else None,
            # A zone that is switched off may read -256.
            temperatures_c={name: value for name, value in temperatures.items() if value is not None and value > -100},
        )

    def read_watts(self) -> float | None:
        if "nvidia,tegra264" in sysfs.read_compatible_names():  # Thor measures its input power with an INA238
            power_files = sysfs.find_paths("sys/bus/i2c/drivers/ina238/*/hwmon/hwmon*/power1_input")
            return sysfs.read_number(power_files[0], 1e6) if len(power_files) == 1 else None
        rails = {}
        for label in sysfs.find_paths("sys/bus/i2c/drivers/ina3221/*/hwmon/hwmon*/in[1-3]_label"):
            channel = label.name[2]
            volts, amperes = (
                sysfs.read_number(label.with_name(f"{quantity}{channel}_input"), 1000) for quantity in ("in", "curr")
            )
            if volts is not None and amperes is not None:
                rails[sysfs.read_text(label)] = volts * amperes
        return next(
            (sum(rails[name] for name in names) for names in _INPUT_RAIL_SETS if rails.keys() >= set(names)), None
        )

    def read_gpu_memory_mib(self, pid: int) -> float | None:
        """Return the GPU memory of process `pid` from nvmap's debugfs file, which only root can read."""
        sizes = re.findall(
            rf"\s{pid}\s+(\d+)K\s*$", sysfs.read_text("sys/kernel/debug/nvmap/iovmm/clients"), re.MULTILINE
        )
        return sum(map(int, sizes)) / 1024 if sizes else None


def _read_power_mode() -> str | None:
    """Return the name of the nvpmodel power mode, since the same ID means different modes on different boards."""
    status = re.search(r"pmode:(\d+)", sysfs.read_text("var/lib/nvpmodel/status"))
    if status is None:
        return None
    mode_id = int(status[1])
    match = re.search(
        rf"^\s*<\s*POWER_MODEL\s+ID={mode_id}\s+NAME=([^\s>]+)", sysfs.read_text("etc/nvpmodel.conf"), re.M
    )
    return match[1] if match else f"mode {mode_id}"
