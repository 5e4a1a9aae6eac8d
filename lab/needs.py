"""What a test needs from the machine. If it is missing the test skips, except in CI, where it fails."""

import importlib.util
import os
import shutil
import subprocess
from pathlib import Path

from lab.child import ROOT
from lab.network import missing


def _lacking(reason: str):
    import pytest

    if os.environ.get("CI"):
        pytest.fail(f"{reason}, and nothing may be skipped in CI", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def needs_namespaces() -> None:
    if reason := missing():
        _lacking(reason)


def needs_tool(name: str) -> str:
    """Return the path of a program."""
    return shutil.which(name) or _lacking(f"{name} is not installed")


def needs_module(*names: str) -> None:
    """Check for top-level modules without paying for their import."""
    for name in names:
        if importlib.util.find_spec(name) is None:
            _lacking(f"{name} is not installed")


def needs_model(name: str) -> str:
    """Return the cached folder of one of the models in `lab.models`."""
    needs_module("huggingface_hub")
    from lab.models import cached

    return cached(name) or _lacking(f"{name} is not cached: run `python -m lab.models`")


def needs_llama_cpp() -> tuple[Path, Path]:
    """Return the folder of llama.cpp's converter, and its server."""
    from lab.llama_cpp import CONVERTER, SERVER

    if not (CONVERTER.exists() and SERVER.exists()):
        _lacking("llama.cpp is not installed: install micromamba, and run `python -m lab.llama_cpp`")
    return CONVERTER.parent, SERVER


def needs_commit(commit: str, folder: Path) -> Path:
    """Unpack the source of an earlier commit into `folder`, and return what to put on PYTHONPATH."""
    archive = subprocess.run([needs_tool("git"), "-C", ROOT, "archive", commit, "src"], capture_output=True)
    if archive.returncode:
        _lacking(f"this checkout's history lacks commit {commit}")
    subprocess.run([needs_tool("tar"), "-x", "-C", folder], input=archive.stdout, check=True)
    return folder / "src"
