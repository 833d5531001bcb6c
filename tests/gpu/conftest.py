import pytest

from tests.gpu.hardware import require_backend


@pytest.fixture(params=["gpu", "interpreter"])
def uses_real_gpu(request, interpreting_machine):
    """Run the test on a GPU (True) and in Triton's interpreter (False)."""
    if request.param == "gpu":
        require_backend("cuda")
    else:
        interpreting_machine()
    return request.param == "gpu"
