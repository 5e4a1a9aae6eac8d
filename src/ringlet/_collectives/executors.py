"""The choice between the two executors, which run the same plans and speak the same bytes."""

from array import array
from collections.abc import Callable

from ringlet._collectives.python_executor import PythonExecutor


def executor_name() -> str:
    return "python"


def new_executor(
    name: str | None, counters: "array[int]", encrypt: bool, watch: Callable[[int, float], None]
) -> PythonExecutor:
    return PythonExecutor(counters, encrypt, watch)
