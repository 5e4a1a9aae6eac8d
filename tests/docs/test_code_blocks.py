"""The docs' code works. docs/internals/development.md says which blocks are run, and which only checked."""

import ast
import functools
import importlib
import inspect
import re

import pytest

import ringlet
from lab import needs_module
from ringlet import _cli
from tests.docs.blocks import PAGES, block_with, blocks
from tests.docs.names import names


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs a block as a program, in a group of one, for three steps at most. Returns its variables."""
    needs_module("torch")
    from ringlet._pipeline.host import ENDLESS

    join, steps = ringlet.join, ringlet.Group.steps
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(ringlet, "join", lambda *name, **options: join(*name, **options | {"size": 1}))

    def three_steps(group, count, *rest, **options):  # A pipeline's loop counts its attempts, not its steps.
        return steps(group, count if count == ENDLESS else min(count, 3), *rest, **options)

    monkeypatch.setattr(ringlet.Group, "steps", three_steps)
    with ringlet.join() as group:

        def run_block(block):
            variables = names(group) | {"__name__": "__main__"}
            exec(compile(block.source, block.page, "exec"), variables)
            return variables

        yield run_block


@pytest.mark.parametrize("block", blocks("python"), ids=str)
def test_a_block_runs(run, block):
    run(block)


def find(name):
    """What `ringlet.a.b` or `group.a` stands for."""
    first, *rest = name.split(".")
    if first == "group":
        member = getattr(ringlet.Group, rest[0])
        return functools.partial(member, None) if callable(member) and len(rest) == 1 else None
    if not hasattr(ringlet, rest[0]):
        needs_module("torch")
        importlib.import_module(f"ringlet.{rest[0]}")
    return functools.reduce(getattr, rest, ringlet)


@pytest.mark.parametrize("block", blocks("python fragment"), ids=str)
def test_a_fragment_calls_what_exists(block):
    tree = compile(block.source, block.page, "exec", ast.PyCF_ONLY_AST | ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    for node in ast.walk(tree):
        call = node if isinstance(node, ast.Call) else None
        name = ast.unparse(call.func if call else node)
        if re.fullmatch(r"(ringlet|group)(\.\w+)+", name) and (found := find(name)) and call:
            keywords = {keyword.arg: None for keyword in call.keywords if keyword.arg}
            inspect.signature(found).bind_partial(*call.args, **keywords)


def test_no_block_escapes_by_its_fence():
    known = ("python", "python fragment")
    assert [str(block) for block in blocks() if block.kind.startswith("py") and block.kind not in known] == []


def test_commands_and_their_options_exist():
    lines = [line for block in blocks("sh", "bash", "console") for line in block.code.splitlines()]
    lines += [
        code for page in PAGES for code in re.findall(r"`(ringlet [^`\n]* --[^`\n]+)`", page.read_text())
    ]
    typed = [
        found for line in lines if (found := re.match(r"(?:\$ )?(?:\w+=\S+ )*ringlet ([a-z]+)([^#]*)", line))
    ]
    assert len(typed) > 10
    for found in typed:
        command = _cli.main.get_command(None, found[1])
        assert command is not None, found[0]
        known = {"--help"}
        for each in (command, *getattr(command, "commands", {}).values()):
            known |= {name for option in each.params for name in (*option.opts, *option.secondary_opts)}
        assert set(re.findall(r"(?<= )--[a-z-]+", found[2].partition(" -- ")[0])) <= known, found[0]


def test_the_accumulation_recipe_gives_the_gradient_of_one_large_batch(run):
    import torch

    variables = run(block_with("docs/guides/loop.md", "*earlier, last"))
    model = variables["model"]
    wanted = torch.autograd.grad(model(variables["data"]), list(model.parameters()))
    torch.testing.assert_close([parameter.grad for parameter in model.parameters()], list(wanted))
