"""Optional dependencies, imported when they are first needed."""

import importlib
from types import ModuleType


def how_to_install(extra: str) -> str:
    return f"Install ringlet[{extra}]: in ringlet's clone, run pip install '.[{extra}]'"


def lacking(library: str, member: str) -> ImportError:
    """The error for a private member that is not in the installed release of `library`."""
    found = f"{library} {importlib.import_module(library).__version__}"
    return ImportError(f"ringlet needs {member}, which {found} lacks. Use another release of either.")


def require(module: str, extra: str) -> ModuleType:
    """Import `module`. If it is not installed, raise ImportError with the command that installs `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        # A package that is there but lacks something of its own has a better story to tell.
        if error.name is None or not f"{module}.".startswith(f"{error.name}."):
            raise
        raise ModuleNotFoundError(
            f"This needs {module}, which is not installed. {how_to_install(extra)}", name=error.name
        ) from None
