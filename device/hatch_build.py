"""Takes the device install's metadata from the main pyproject.toml, so that each dependency is listed once."""

import sys
from pathlib import Path
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface
from packaging.requirements import Requirement

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


class DeviceMetadata(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        project = tomllib.loads(Path(self.root, "../pyproject.toml").read_text("utf-8"))["project"]
        training_only = {Requirement(line).name for line in project["optional-dependencies"]["compress"]}
        project["dependencies"] = [
            line for line in project["dependencies"] if Requirement(line).name not in training_only
        ]
        metadata.update({key: project[key] for key in metadata["dynamic"]})
