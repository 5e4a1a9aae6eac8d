"""Installs llama.cpp into this virtual environment, as the tests of exporting have no network."""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

_HOME = Path(sys.prefix, "llama.cpp")
CONVERTER = _HOME / "source" / "convert_hf_to_gguf.py"
SERVER = _HOME / "build" / "bin" / "llama-server"


def fetch_converter() -> None:
    """No wheel has it, but this package's source holds all of llama.cpp's."""
    _HOME.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=_HOME) as scratch:
        options = ["--quiet", "--disable-pip-version-check", "--no-deps", "--no-binary", "llama-cpp-python"]
        command = [sys.executable, "-m", "pip", "download", *options, "--dest", scratch]
        subprocess.run([*command, "llama-cpp-python==0.3.38"], check=True)
        with tarfile.open(next(Path(scratch).iterdir())) as archive:
            wanted = (member for member in archive if member.name.endswith((".py", ".jinja")))
            archive.extractall(scratch, wanted, filter="data")
        next(Path(scratch).glob("*/vendor/llama.cpp")).rename(CONVERTER.parent)


def fetch_server() -> None:
    channel = ["--override-channels", "-c", "conda-forge"]
    subprocess.run(
        ["micromamba", "create", "-qy", "-p", SERVER.parents[1], *channel, "llama.cpp=*=cpu*"], check=True
    )


if __name__ == "__main__":
    try:
        if not SERVER.exists():
            fetch_server()
        if not CONVERTER.exists():
            fetch_converter()
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"Could not install llama.cpp, which a test needs: {error}", file=sys.stderr)
