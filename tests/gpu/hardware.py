"""Skips the tests whose hardware or backend is missing."""

import pytest

from edgediag.backends.gpu import Gpu
from edgediag.backends.registry import resolve_backend_name
from edgediag.spec.errors import InputError


def require_gpu() -> Gpu:
    try:
        return Gpu()
    except (ImportError, InputError) as error:
        pytest.skip(f"no GPU: {str(error).partition('. ')[0]}")


def require_backend(backend):
    try:
        resolve_backend_name(backend)[-1].create_loader(1)
    except InputError as error:
        pytest.skip(str(error).splitlines()[0])
