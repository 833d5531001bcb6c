"""Imports the user's source file, and builds the model that it defines."""

import ast
import contextlib
import importlib
import importlib.util
import inspect
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from edgediag.graph.run import use_seed
from edgediag.importers.capture import summarize_error, suppress_output
from edgediag.spec.errors import InputError, format_setting

_CONFIG_NAMES = re.compile(r"(\w+_)?(args|cfg|conf|configs?|hparams|opts?|options|params|settings)", re.IGNORECASE)


def build_module(source: str, arguments: Sequence[str] = (), seed: int = 0) -> nn.Module:
    """Return the module built by the class or factory `source` (`FILE.py:NAME`), with the generator set to `seed`.

    Each of `arguments` is `name=value`, or a bare value passed by position.
    """
    file, _, name = source.rpartition(":")
    if not file or not name.isidentifier():
        raise InputError(f"{source} must name a file and a class or function in it, as in models.py:MyNet.")
    pairs = [re.fullmatch(r"(?:([A-Za-z_]\w*)\s*=)?(.*)", argument, re.DOTALL).groups() for argument in arguments]  # type: ignore[union-attr]
    with import_source(source) as namespace:
        if not hasattr(namespace, name):
            defined_names = [
                key for key, value in vars(namespace).items() if getattr(value, "__module__", 0) == namespace.__name__
            ]
            raise InputError(f"{file} defines no {name}. It defines: {', '.join(defined_names) or 'nothing'}.")
        factory = getattr(namespace, name)
        try:
            with suppress_output(), use_seed(seed):
                positional = [_parse_literal(value) for key, value in pairs if not key]
                keywords = {key: _parse_literal(value) for key, value in pairs if key}
                module = factory if isinstance(factory, nn.Module) else factory(*positional, **keywords)
        except Exception as error:  # the user's code can raise anything
            hint = _format_build_hint(factory, file, name)
            raise InputError(f"Building {name} failed with {summarize_error(error)}. {hint}") from error
    if not isinstance(module, nn.Module):
        raise InputError(f"{name} gave a {type(module).__name__}. It must give a torch.nn.Module.")
    return module


def _format_build_hint(factory: Any, file: str, name: str) -> str:
    try:
        parameters = list(inspect.signature(factory).parameters.values())
    except (TypeError, ValueError):  # it is not callable, or is built in
        parameters = []
    config_names = [
        parameter.name
        for parameter in parameters
        if parameter.kind != parameter.VAR_POSITIONAL and _CONFIG_NAMES.fullmatch(parameter.name)
    ]
    factory_hint = (
        f"add a function to {file} that builds the model, and name it with {format_setting('model', f'{file}:build')}"
    )
    if config_names:
        return (
            f"Its argument {config_names[0]} seems to be an object, which cannot be passed as text. "
            f"So {factory_hint}:\n\n"
            f"def build():\n    {config_names[0]} = ...  # as in your training script\n"
            f"    return {name}({config_names[0]})"
        )
    return f"Pass its arguments with {format_setting('model_arg', 'name=value')}. If one is an object, {factory_hint}."


def _parse_literal(text: str) -> Any:
    """Return `text` as a Python literal, with booleans in any letter case, or unchanged if it is not one."""
    if (word := text.strip().lower()) in ("true", "false"):
        return word == "true"
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError):
        return text


@contextlib.contextmanager
def import_source(source: str | None) -> Iterator[Any]:
    """Import the file of `source` (`FILE.py:NAME`) and yield its module, or None if `source` is None.

    Inside the block, the file's directory, its package and the working directory are on `sys.path`.
    """
    if source is None:
        yield None
        return
    path = Path(source.rpartition(":")[0] or source).resolve()
    if not path.is_file() or path.suffix != ".py":
        raise InputError(f"{source} names no Python file. Write it as in {format_setting('model', 'models.py:MyNet')}.")
    package = path.parent
    while (package / "__init__.py").exists() and (package.parent / "__init__.py").exists():
        package = package.parent
    search_path, loaded_modules, main_namespace = sys.path[:], set(sys.modules), vars(sys.modules["__main__"])
    sys.path[:0] = [str(path.parent), str(package.parent), str(Path.cwd())]
    injected_names: list[str] = []
    try:
        try:
            with suppress_output():
                namespace = _import_file(path, package)
        except (Exception, SystemExit) as error:
            raise InputError(
                f"Importing {path} failed with {summarize_error(error)}. Fix that, "
                "or move the model into a file of its own."
            ) from error
        # A model that was pickled by a script belongs to `__main__`.
        injected_names = [
            name for name, value in vars(namespace).items() if isinstance(value, type) and name not in main_namespace
        ]
        main_namespace.update({name: getattr(namespace, name) for name in injected_names})
        yield namespace
    finally:
        sys.path[:] = search_path
        for name in injected_names:
            del main_namespace[name]
        # Unload the user's modules, so that another directory's `model.py` is not mistaken for this one.
        for name in set(sys.modules) - loaded_modules:
            if (
                name.split(".")[0] == package.name
                or Path(getattr(sys.modules[name], "__file__", None) or "/").parent == path.parent
            ):
                del sys.modules[name]


def _import_file(path: Path, package: Path) -> Any:
    # Imported as a member of its package, so that `from .layers import ...` works too.
    name = ".".join(path.relative_to(package.parent).with_suffix("").parts)
    if package.name in sys.modules or not all(part.isidentifier() for part in name.split(".")):
        name = "edgediag_user_model"
    elif (package / "__init__.py").exists():  # which may itself import this file
        sys.path.insert(0, str(package.parent))
        return importlib.import_module(name)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    sys.modules[name] = namespace = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(namespace)
    return namespace
