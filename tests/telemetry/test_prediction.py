"""`ringlet bench --model-size N --step-time T`."""

import json

import pytest
from click.testing import CliRunner

from lab import results
from ringlet._cli import main, prediction


def test_sizes_and_times_are_read_as_people_write_them():
    counts = {"3M": 3e6, "1.5e9": 1.5e9, "7b": 7e9, "124_000": 124e3, " 350 k": 35e4}
    assert {text: prediction.parse_count(text) for text in counts} == counts
    times = {"250ms": 0.25, "1.5s": 1.5, "2": 2, ".5 min": 30, "1e-1": 0.1}
    assert {text: prediction.parse_seconds(text) for text in times} == times


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--model-size 3M", "go together"),
        ("--model-size 3MB --step-time 1", "'3MB' is not a number of parameters"),
        ("--model-size 1e999 --step-time 1", "not a number of parameters"),
        ("--model-size 3M --step-time 0", "'0' is not a time"),
        ("--model-size 3M --step-time nan", "not a time"),
    ],
)
def test_bad_options_are_refused_before_any_search(arguments, words):
    outcome = CliRunner().invoke(main, ["bench", *arguments.split()])
    assert outcome.exit_code == 2 and words in outcome.output


@pytest.mark.parametrize(
    ("plain", "words"),
    [
        (0.05, "no compression"),
        (0.3, "set int8 yourself"),
        (8, "set streamed+int8 yourself"),
        (100, "set streamed+sparse yourself"),
        (1000, "One machine alone is faster"),
    ],
)
def test_the_advice_is_the_mildest_fast_method_and_never_a_costly_one(plain, words):
    savings = dict(zip(prediction.METHODS, (1, 2, 2, 4, 8, 60, 1e4, 1e4), strict=True))
    outlook = prediction.outlook({method: plain / saving for method, saving in savings.items()}, 2, 1.0)
    assert words in prediction.table(outlook | {"parameters": 1})


def test_on_a_slow_link_no_method_is_promised_more_than_the_wire_allows(lab):
    command = [
        "ringlet",
        "bench",
        "--sizes",
        "1K",
        "--model-size",
        "100M",
        "--step-time",
        "1s",
        "--size",
        "2",
    ]
    first, second = lab.hosts(2, rate="20mbit")
    text, page = results([first.start([*command, "--json"]), second.start(command)], 120)
    rows = {row["method"]: row for row in json.loads(text)["prediction"]["methods"]}
    assert list(rows) == [*prediction.METHODS, "streamed+int8", "streamed+sparse"]
    for method, row in rows.items():
        assert row["speedup"] == pytest.approx(2 / (1 + row["seconds"]))
        assert f"{method}  " in page and f"{row['speedup']:.2f}x" in page
    # Load can only lengthen a sample, or the fixed cost that is taken off it, so the bound is loose.
    assert rows["plain"]["seconds"] > 0.3 * 100e6 * 32 / 20e6
