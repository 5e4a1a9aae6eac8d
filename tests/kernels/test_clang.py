"""Macs build with clang. A failed build is no failed install, so it would only show as slowness."""

import subprocess
import sysconfig
from pathlib import Path

from lab import needs_tool

PACKAGE = Path(__file__).parents[2] / "src/ringlet"


def test_clang_takes_every_source_without_a_warning():
    includes = [f"-I{PACKAGE / '_native/kernels'}", "-isystem", sysconfig.get_path("include")]
    flags = ["-fsyntax-only", "-Wall", "-Werror", "-DPy_LIMITED_API=0x030B0000"]
    subprocess.run([needs_tool("clang"), *flags, *includes, *PACKAGE.glob("**/*.c")], check=True)
