"""Messages name a setting as its reader would give it."""

import ast
import re
from pathlib import Path

import pytest
from click.testing import CliRunner

import ringlet
from ringlet._cli import main
from ringlet._cli.options import KEYWORDS
from ringlet._group import failures
from ringlet._membership.actions import Ended, Ending
from ringlet._recipe import OPTIONS
from ringlet._wording import in_command, setting

# What both a command and a program reach.
SHARED = [
    "_finetune",
    "_group",
    "_launch",
    "_membership",
    "_models",
    "_node",
    "_pipeline",
    "_topology",
    "_transfer",
]


@pytest.mark.parametrize(
    ("keyword", "value", "program", "command"),
    [
        ("primary", True, "primary=True", "--primary"),
        ("elastic", False, "elastic=False", "--fixed"),
        ("split", "pipeline", 'split="pipeline"', "--split pipeline"),
        ("stall_timeout", None, "stall_timeout", "--stall-timeout"),
        ("checkpoint", None, "checkpoint", "--output"),
        ("trust_refusals", False, "trust_refusals=False", "RINGLET_TRUST_REFUSALS=0"),
    ],
)
def test_a_setting_is_a_keyword_a_flag_or_a_variable(keyword, value, program, command):
    with main.make_context("ringlet", ["finetune"]) as context:
        main.resolve_command(context, ["finetune"])
        assert setting(keyword, value) == command
    assert setting(keyword, value) == program


def test_advice_for_a_lost_quorum_is_taken_by_the_command():
    with in_command({"--primary"}):
        message = str(failures.ended("step 3", Ended("g", Ending.NO_QUORUM, "1 of 2")))
    assert "with --primary on" in message
    variable, value = re.search(r"(RINGLET_\w+)=(\w+)", message).groups()
    refused = CliRunner().invoke(main, ["finetune", "--join", "--fixed"], env={variable: value})
    assert "RINGLET_ON_QUORUM_LOSS=fork needs --elastic" in refused.stderr
    with pytest.raises(ValueError, match='on_quorum_loss="fork" needs elastic=True'):
        ringlet.join(on_quorum_loss=value)


def test_no_shared_message_spells_out_a_keyword():
    keywords = {*KEYWORDS, *OPTIONS, "checkpoint", "device", "memory", "on_quorum_loss"}
    pattern, found = re.compile(rf"(?<![\w-])({'|'.join(keywords)})=|\b(\w+_timeout|min_size)\b"), []
    for path in (path for name in SHARED for path in Path(ringlet.__file__).with_name(name).rglob("*.py")):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        exempt = {node.value for node in nodes if isinstance(node, ast.Expr)}
        exempt |= {node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "program"}
        texts = [str(node.value) for node in nodes if isinstance(node, ast.Constant) and node not in exempt]
        found += [f"{path.name}: {text}" for text in texts if " " in text and pattern.search(text)]
    assert found == [f"failures.py: {failures.AFTER_LOSS}"]  # It is given as `program`, by name.
