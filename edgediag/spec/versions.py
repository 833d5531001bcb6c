"""The package versions that a bundle records."""

from importlib import metadata


def get_package_version(name: str) -> str:
    """Return the installed version of `name`, or "not installed" for a checkout that is only on the module path."""
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return "not installed"
