import inspect
import json

import click
from click.testing import CliRunner

import ringlet
from ringlet._cli import COMMANDS, main
from ringlet._cli.options import KEYWORDS, join_options


def settings_from(*arguments):
    @click.command()
    @join_options()
    def show(settings):
        click.echo(json.dumps(settings))

    return json.loads(CliRunner().invoke(show, arguments, catch_exceptions=False).stdout)


def test_only_typed_options_reach_join():
    assert set(KEYWORDS) <= set(inspect.signature(ringlet.join).parameters)
    assert settings_from() == {}
    assert settings_from(
        "--no-encrypt", "--fixed", "--peers", "a, [::1]:5,", "--peers=b", "--min-size=2"
    ) == {
        "encrypt": False,
        "elastic": False,
        "peers": ["a", "[::1]:5", "b"],
        "min_size": 2,
    }


def test_help_loads_every_command():
    result = CliRunner().invoke(main, ["--help"], catch_exceptions=False)
    assert [line.split()[0] for line in result.stdout.partition("Commands:\n")[2].splitlines()] == [*COMMANDS]


def test_only_a_command_that_takes_several_devices_offers_them():
    helps = {name: CliRunner().invoke(main, [name, "-h"]).stdout for name in ("finetune", "chat", "evaluate")}
    assert [name for name, text in helps.items() if "cuda:0,cuda:2" in text] == ["finetune"]


def test_an_error_is_one_line_without_terminal_escapes(monkeypatch):
    def join(**settings):
        raise ringlet.PeerLost("\x1b[2Jstudio left")

    monkeypatch.setattr(ringlet, "join", join)
    runner = CliRunner()
    runner.mix_stderr = False  # click 8.1 mixes by default
    result = runner.invoke(main, ["bench"])
    assert result.exit_code == 1
    assert result.stderr.splitlines()[-1] == r"Error: \x1b[2Jstudio left"


def without_torch():
    import sys

    sys.modules["torch"] = sys.modules["transformers"] = None
    return [
        CliRunner().invoke(main, line).output for line in ("--help", "finetune --help", "finetune --join")
    ]


def test_help_needs_no_torch_and_finetune_names_its_extra(local):
    commands, options, error = local.start(without_torch).result()
    assert "finetune" in commands and "--lora-rank" in options and "ringlet[finetune]" in error
