"""The NEON kernels, cross-compiled and emulated, give the same bits as this machine."""

import struct
import subprocess
from pathlib import Path

import numpy as np
import pytest

from lab import needs_tool
from ringlet._kernels import low_rank, twin
from ringlet._kernels.low_rank import Product
from tests.kernels.cases import cases

SOURCES = Path(__file__).parents[2] / "src/ringlet/_native/kernels"


@pytest.fixture(scope="module")
def emulate(tmp_path_factory):
    compiler, emulator = needs_tool("aarch64-linux-gnu-gcc"), needs_tool("qemu-aarch64")
    program = tmp_path_factory.mktemp("neon") / "driver"
    files = [
        Path(__file__).with_name("driver.c"),
        *(SOURCES / f"{x}.c" for x in ("dispatch", "neon", "scalar")),
    ]
    flags = ["-O3", "-ffp-contract=off", "-Wall", "-Wextra", "-Werror", "-static", f"-I{SOURCES}"]
    subprocess.run([compiler, *flags, *files, "-lm", "-o", program], check=True)

    def run(calls):
        """Each call is its four numbers and four operands. Returns each one's out and aux."""
        request = b"".join(
            struct.pack("<8q", *call, *map(len, data)) + b"".join(data) for call, data in calls
        )
        reply = subprocess.run([emulator, program, "neon"], input=request, stdout=subprocess.PIPE, check=True)
        ends = np.cumsum([0, *(len(data[0]) + len(data[3]) for _, data in calls)])
        return [reply.stdout[ends[index] : ends[index + 1]] for index in range(len(calls))]

    return run


def test_streaming_kernels(emulate):
    everything = list(cases())
    outcomes = emulate([((case.code, case.count, 0, 0), case.operands) for case in everything])
    assert [
        case for case, found in zip(everything, outcomes, strict=True) if found != case.outcome(twin.run)
    ] == []


@pytest.mark.parametrize("scale", [1, 1e-39, np.inf])
def test_the_products_that_every_member_repeats(emulate, scale):
    rng = np.random.default_rng(0)
    matrix, left, right = (rng.standard_normal(shape, np.float32) for shape in ((45, 70), (6, 45), (6, 70)))
    left *= np.float32(scale)
    data = (matrix.tobytes(), right.tobytes(), b"", left.tobytes())
    found = emulate([((-1 - Product.EXPAND, 45, 70, 6), data), ((-5, 45, 0, 6), (b"", b"", b"", data[3]))])
    low_rank.multiply(Product.EXPAND, matrix, left, right)
    low_rank.orthonormalize(left)
    assert found == [matrix.tobytes() + data[3], left.tobytes()]
