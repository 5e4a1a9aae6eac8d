"""The C kernels give the twin's bits, and both refuse calls that do not fit."""

import ctypes
import os
import platform
import subprocess
import sys
import threading

import numpy as np
import pytest

from ringlet import _kernels
from ringlet._kernels import low_rank, twin
from ringlet._kernels.low_rank import Product
from tests.kernels.cases import CODES, cases

BEST = _kernels.implementation


def use(name, monkeypatch):
    if name == "numpy":
        monkeypatch.setattr(_kernels, "native", None)
        return twin.run
    if _kernels.native is None:
        assert not os.environ.get("CI"), "the C extension was not built"
        pytest.skip("the C extension was not built")
    assert _kernels.native.select(name if name == "scalar" else BEST)
    return _kernels.native.run


@pytest.fixture(params=["best", "scalar", "numpy"])
def run(request, monkeypatch):
    native = _kernels.native
    yield use(request.param, monkeypatch)
    if native is not None:
        native.select(BEST)


@pytest.fixture(scope="module")
def expected():
    return [(case, case.outcome(twin.run)) for case in cases()]


@pytest.fixture
def flush_to_zero():
    """Sets the mode as `torch.set_flush_denormal(True)` does."""
    if platform.libc_ver()[0] != "glibc" or platform.machine() != "x86_64":
        pytest.skip("knows only the floating-point environment of glibc on x86-64")
    libm = ctypes.CDLL("libm.so.6")
    saved, changed = (ctypes.c_uint32 * 8)(), (ctypes.c_uint32 * 8)()
    libm.fegetenv(saved)
    changed[:] = [*saved[:7], saved[7] | 0x8040]
    libm.fesetenv(changed)
    yield
    libm.fesetenv(saved)


def differing(expected, run):
    return [case for case, outcome in expected if case.outcome(run) != outcome]


@pytest.mark.parametrize("run", ["best", "scalar"], indirect=True)
def test_same_bits_as_the_twin(run, expected):
    assert differing(expected, run) == []


def test_flush_to_zero_changes_nothing_and_is_left_on(run, expected, flush_to_zero):
    assert differing([pair for pair in expected if pair[0].count == 1031], run) == []
    assert (np.array([1e-38], np.float32) / 4).view(np.uint32) == 0


def test_the_output_may_be_an_input(run):
    rng = np.random.default_rng(1)
    for code, kernel in enumerate(twin.KERNELS):
        if kernel.sizes[0] == kernel.sizes[1] == kernel.sizes[2]:
            a, b, apart = (np.frombuffer(rng.bytes(301 * kernel.sizes[0]), np.uint8).copy() for _ in range(3))
            first, second = a.copy(), b.copy()
            for out, x, y in ((apart, a, b), (first, first, b), (second, a, second)):
                run(code, out, x, y, None, 301, (0.5, 2, 3))
            assert apart.tobytes() == first.tobytes() == second.tobytes(), kernel.name


def test_every_operand_is_checked_for_length(run):
    for code, kernel in enumerate(twin.KERNELS):
        sizes = _kernels.operand_bytes(code, 300)
        for short in np.flatnonzero(sizes):
            operands = [bytearray(size - (index == short)) for index, size in enumerate(sizes)]
            with pytest.raises(ValueError, match=f"{kernel.name} needs {sizes[short]} bytes"):
                run(code, *operands, 300)


def test_bad_calls_are_refused(run):
    x, code = np.ones(16, np.float32), CODES["sum_float32"]
    for arguments, message in [
        ((-1, x, x, x, None, 1), "no kernel"),
        ((len(CODES), x, x, x, None, 1), "no kernel"),
        ((code, x, x, x, None, -1), "negative"),
        ((code, x, x, x, None, 1 << 62), "needs"),
        ((code, x, x, None, None, 1), "needs 4 bytes in b"),
        ((code, x[1:], x, x, None, 8), "overlap"),
        ((code, x, x[::2], x, None, 8), "contiguous"),
        ((code, x, x, x, None, 1, [1] * 5), "coefficients"),
        ((code, bytes(4), x, x, None, 1), "writable|read-only"),
        ((CODES["select_float32"], bytearray(1 << 20), None, None, bytearray(1 << 20), 65537), "needs|span"),
        ((CODES["scatter_sparse_float32"], bytearray(1 << 20), bytes(1 << 20), None, x, 4097), "needs|tile"),
    ]:
        with pytest.raises((ValueError, BufferError), match=message):
            run(*arguments)
    assert (x == 1).all()
    with pytest.raises(TypeError, match="band does not support float32"):
        _kernels.code("band", x.dtype)


@pytest.mark.parametrize("run", ["best"], indirect=True)
def test_other_threads_run_during_a_kernel(run):
    x, go, ran = np.ones(1 << 20, np.float32), threading.Event(), []
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # so that only a kernel can give the GIL away
    try:
        go.set()
        for _ in range(20_000):
            run(CODES["max_float32"], x, x, x, None, x.size)
            if ran:
                break
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 5, 2), (33, 70, 4), (18, 131, 7), (64, 64, 9)])
def test_low_rank_products(run, shape, monkeypatch):
    rows, columns, rank = shape
    rng = np.random.default_rng(2)
    inputs = [rng.standard_normal(s, np.float32) for s in ((rows, columns), (rank, rows), (rank, columns))]
    matrix, left, right = (x.astype(np.float64) for x in inputs)

    def outcome(product):
        arrays = [x.copy() for x in inputs]
        low_rank.multiply(product, *arrays)
        return arrays

    np.testing.assert_allclose(outcome(Product.FIND_LEFT)[1], right @ matrix.T, atol=1e-4)
    np.testing.assert_allclose(outcome(Product.FIND_RIGHT)[2], left @ matrix, atol=1e-4)
    np.testing.assert_allclose(outcome(Product.SUBTRACT)[0], matrix - left.T @ right, atol=1e-4)
    expanded, basis, twins_basis = outcome(Product.EXPAND)[0], inputs[1].copy(), inputs[1].copy()
    np.testing.assert_allclose(expanded, left.T @ right, atol=1e-4)
    low_rank.orthonormalize(basis)
    q, r = np.linalg.qr(left.T)
    np.testing.assert_allclose(basis, (q * np.sign(np.diag(r))).T, atol=1e-5)

    monkeypatch.setattr(_kernels, "native", None)
    low_rank.orthonormalize(twins_basis)
    assert (expanded.tobytes(), basis.tobytes()) == (
        outcome(Product.EXPAND)[0].tobytes(),
        twins_basis.tobytes(),
    )


def test_orthonormalize_drops_dependent_rows_and_passes_nan_on(run):
    row = np.random.default_rng(3).standard_normal(50)
    factor = np.array([row * 1e30, 0 * row, row * 1e-30, row[::-1], row + np.inf], np.float32)
    low_rank.orthonormalize(factor)
    np.testing.assert_allclose(factor[:4] @ factor[:4].T, np.diag([1, 0, 0, 1]), atol=1e-6)
    assert (factor[4].view(np.uint32) == 0x7FC00000).all()


@pytest.mark.parametrize("run", ["best"], indirect=True)
def test_low_rank_checks_its_buffers(run):
    matrix, factor = np.zeros((8, 8), np.float32), np.zeros((2, 8), np.float32)
    for shape in ((9, 8, 2), (8, 8, 3), (1 << 62, 4, 2), (8, -1, 2)):
        with pytest.raises(ValueError, match=r"must hold|no such"):
            _kernels.native.low_rank(Product.EXPAND, matrix, factor, factor, *shape)


@pytest.mark.parametrize(
    ("setting", "setup", "chosen"),
    [
        ("numpy", "", "numpy"),
        ("scalar", "", "numpy" if BEST == "numpy" else "scalar"),
        ("typo", "", BEST),
        ("", "import sys; sys.modules['ringlet._native.extension'] = None;", "numpy"),
    ],
)
def test_choice_of_implementation(setting, setup, chosen):
    program = setup + "from ringlet import _kernels; print(_kernels.implementation)"
    environment = os.environ | {"RINGLET_KERNELS": setting}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.stdout.strip() == chosen, done.stderr
    assert ("is ignored" in done.stderr) == (setting == "typo" and BEST != "numpy")
