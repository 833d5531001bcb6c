"""The profiles that `profile --save` stores in a bundle. Users add and delete them, so they have no checksum."""

import re
import warnings
from pathlib import Path

import msgspec

from edgediag.profiling.job import Report
from edgediag.spec.errors import InputError, format_setting
from edgediag.storage.bundle import Bundle
from edgediag.storage.outputs import write_output

PROFILES_DIRECTORY = "profiles"


class SavedProfile(msgspec.Struct, frozen=True):
    bundle: str  # the fingerprint of the profiled bundle
    profile: Report

    @property
    def device(self) -> str:
        return self.profile.machine.board or self.profile.machine.processor

    @property
    def setup(self) -> list[str]:
        """The settings that distinguish this profile from others of the same device."""
        report = self.profile
        first_profile, conditions = next(iter(report.modes.values())), (report.conditions or {}).get("before")
        parts = (
            first_profile.engine and first_profile.engine.gpu.name,
            f"{report.backend} {first_profile.precision}",
            f"{report.threads} thread{'s' * (report.threads > 1)}",
            conditions and conditions.power_mode and f"power mode {conditions.power_mode}",
        )
        return [str(part) for part in parts if part]


def save_profile(bundle: Bundle, report: Report) -> Path:
    """Write `report` into `bundle` and return its path. It replaces a profile of the same device and settings."""
    saved = SavedProfile(bundle.fingerprint, report)
    name = "-".join(re.findall(r"[a-z0-9]+", " ".join([saved.device, *saved.setup]).lower()))
    file = bundle.path / PROFILES_DIRECTORY / f"{name}.json"
    content = msgspec.json.format(msgspec.json.encode(saved)) + b"\n"
    write_output(file, content, "Profile a copy of the bundle in a writable directory.")
    return file


def load_saved_profiles(bundle: Bundle) -> list[SavedProfile]:
    """Return the saved profiles whose fingerprint matches `bundle`, and warn about the others.

    A bundle that replaces another inherits its profile files.
    """
    profiles = []
    for file in sorted((bundle.path / PROFILES_DIRECTORY).glob("[!.]*.json")):
        saved = _read_profile(file)
        if saved.bundle == bundle.fingerprint:
            profiles.append(saved)
        else:
            message = f"{file} was measured on another bundle, so the report leaves it out."
            warnings.warn(f"{message} Profile again, with {format_setting('save', True)}.", stacklevel=2)
    return profiles


def _read_profile(file: Path) -> SavedProfile:
    try:
        saved = msgspec.json.decode(file.read_bytes(), type=SavedProfile)
        if not saved.profile.modes:
            raise msgspec.ValidationError("it has no modes")
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(
            f"{file} is not a profile that `edgediag profile {format_setting('save', True)}` wrote ({error}). "
            "Copy it again, or move it away."
        ) from error
    return saved
