"""Builds the C extension. It is optional: without a compiler the package runs on the NumPy twin."""

import sysconfig
from pathlib import Path

from setuptools import Extension, setup

PACKAGE = Path("src/ringlet")
# Free-threaded Python does not load abi3 extensions.
ABI3 = not sysconfig.get_config_var("Py_GIL_DISABLED")


def files(pattern: str) -> list[str]:
    return sorted(path.as_posix() for path in PACKAGE.glob(pattern))


native = Extension(
    "ringlet._native.extension",
    sources=files("**/*.c"),
    depends=files("**/*.h"),
    include_dirs=[(PACKAGE / "_native" / "kernels").as_posix()],
    define_macros=[("Py_LIMITED_API", "0x030B0000")] if ABI3 else [],
    libraries=["m"],
    # Members must get the same bits on any processor, so no arithmetic is fused or reordered.
    extra_compile_args=["-O3", "-fno-fast-math", "-ffp-contract=off", "-fvisibility=hidden"],
    py_limited_api=ABI3,
    optional=True,
)

setup(
    ext_modules=[native],
    exclude_package_data={"": ["*.c", "*.h"]},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if ABI3 else {},
)
