"""Binds a library's entry points to a context struct, as CPython built-in functions: a ctypes call costs 1 µs.

The C source includes no Python header. The struct has the addresses of the few stable ABI functions that it calls.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

# The fields of the C struct, each with the format of its declaration. All have the size of a pointer.
PYTHON_API = {
    "PyObject_CallFunctionObjArgs": "object *(*{})(object *, ...)",
    "PyObject_Call": "object *(*{})(object *, object *, object *)",
    "PyBytes_FromStringAndSize": "object *(*{})(const void *, ptrdiff_t)",
    "PyBytes_AsString": "char *(*{})(object *)",
    "PyTuple_Size": "ptrdiff_t (*{})(object *)",
    "PyTuple_GetItem": "object *(*{})(object *, ptrdiff_t)",
    "PyUnicode_Compare": "int (*{})(object *, object *)",
    "PyDict_New": "object *(*{})(void)",
    "PyDict_SetItem": "int (*{})(object *, object *, object *)",
    "PyLong_AsSsize_t": "ptrdiff_t (*{})(object *)",
    "PyBool_FromLong": "object *(*{})(long)",
    "PyEval_SaveThread": "void *(*{})(void)",
    "PyEval_RestoreThread": "void (*{})(void *)",
    "Py_DecRef": "void (*{})(object *)",
}
OBJECTS = (
    *("ndarray", "none", "empty_tuple"),
    *("result_type", "diagnosed", "unfamiliar", "mode", "layout", "explain", "fallback", "next_context"),
)
ARRAYS = {
    **dict.fromkeys(
        ("weights", "scale_factors", "inverse_level_bounds", "healthy_bounds", "gaussians", "novelty_limit"),
        "const float *{}",
    ),
    **dict.fromkeys(("class_offsets", "channel_offsets"), "const int32_t *{}"),
    **dict.fromkeys(("sensor_names", "classes"), "object *const *{}"),
    "scratch": "float *{}",
}
NUMBERS = {"sensor_count": "ptrdiff_t {}", "healthy_index": "ptrdiff_t {}", "next_predict": "entry_point *{}"}
FIELDS = PYTHON_API | dict.fromkeys(OBJECTS, "object *{}") | ARRAYS | NUMBERS

_create_builtin = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


class Context(np.ndarray[Any, Any]):
    """The struct's memory. It references every object that it points to, and its bound functions reference it."""

    values: dict[str, Any]


def bind_function(library: ctypes.CDLL, function_name: str, values: dict[str, Any]) -> Callable[..., Any]:
    """Return an entry point of `library`, bound to a context with the field `values`. Other fields are null."""
    values = {"ndarray": np.ndarray, "none": None, "empty_tuple": ()} | values
    words = dict.fromkeys(FIELDS, 0) | {name: _get_address(getattr(ctypes.pythonapi, name)) for name in PYTHON_API}
    for name, value in values.items():
        words[name] = id(value) if name in OBJECTS else value.ctypes.data if name in ARRAYS else value
    context = np.array(list(words.values()), np.uintp).view(Context)
    context.values = values
    definition = ctypes.addressof(ctypes.c_char.in_dll(library, f"{function_name}_definition"))
    bound: Callable[..., Any] = _create_builtin(definition, context, None)
    return bound


def _get_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def copy_aligned(values: ArrayLike, dtype: DTypeLike = np.float32) -> NDArray[Any]:
    """Return a flat copy of `values` that is aligned to a cache line."""
    flat = np.asarray(values, dtype).ravel()
    memory = np.empty(flat.size + 64, dtype)
    copy = memory[-memory.ctypes.data % 64 // flat.itemsize :][: flat.size]
    copy[:] = flat
    return copy
