import subprocess
import sys


def test_capture_and_evaluation_modules_do_not_import_large_libraries():
    script = (
        "import sys, edgediag.importers.teacher, edgediag.evaluation.modes;"
        "print({'scipy.optimize', 'scipy.sparse', 'onnxruntime'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
