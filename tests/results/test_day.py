"""A user's day with a real model: fine-tune over two hosts, evaluate, chat, and take it to other tools."""

import csv
import json
import random
import socket
import urllib.request

import pytest

from lab import needs_llama_cpp, needs_model, needs_module, results, wait_until
from tests.finetune import tiny  # noqa: F401  It skips this test where a framework is missing.
from tests.finetune.plain import events
from tests.results.plain import greedy, mlx_answers, opened, ringlet

import transformers  # isort: skip

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# It is shorter than the template's own, and mlx-lm takes 50 ms for each token on a CPU.
SYSTEM = "Log"
THINGS = ["cats", "dogs", "books", "cars", "keys", "hats", "pens", "eggs"]
MOST_TOKENS = 8


def save_table(path, pairs):
    rows = [(f"I have {count} {thing}", f"{thing}={count}", SYSTEM) for thing, count in pairs]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("sentence", "record", "task"), *rows])
    return [[{"role": "system", "content": SYSTEM}, {"role": "user", "content": row[0]}] for row in rows]


def llama_cpp_answers(local, server, model, chats):
    """By its own tokenizer, and with the template and the stop tokens that the file holds."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    options = ["--host", "127.0.0.1", "--port", port, "--threads", 1, "--ctx-size", 256, "--parallel", 1]
    process = local.start([server, "--model", model, *options, "--offline", "--no-warmup"])
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(chat):
        body = json.dumps({"messages": chat, "temperature": 0, "max_tokens": MOST_TOKENS}).encode()
        with opener.open(f"http://127.0.0.1:{port}/v1/chat/completions", body, 60) as reply:
            (choice,) = json.load(reply)["choices"]
        return choice["message"]["content"], choice["finish_reason"] == "stop"

    def is_up():
        assert process.running
        try:
            return opener.open(f"http://127.0.0.1:{port}/health", timeout=10).close() is None
        except OSError:
            return False

    wait_until(is_up, 60, "llama.cpp's server")
    return list(map(ask, chats))


@pytest.mark.timeout(600)
def test_from_a_table_to_the_same_answers_in_every_tool(tmp_path, lab, local):
    needs_module("mlx_lm")
    base, (llama_cpp, server) = needs_model(MODEL), needs_llama_cpp()
    pairs = [(thing, count) for thing in THINGS for count in range(2, 10)]
    random.Random(0).shuffle(pairs)
    save_table(train := tmp_path / "train.csv", pairs[20:])
    chats, out = save_table(test := tmp_path / "test.csv", pairs[:20]), tmp_path / "out"

    columns = ["--columns", "prompt=sentence,completion=record,system=task"]
    options = [*columns, "--steps", 12, "--batch-size", 4, "--lr", 0.001, "--split", "pipeline", "--size", 2]
    options += ["--schedule", "constant", "--warmup", 0, "--validate-every", 12]
    desk, laptop = lab.hosts(2)
    first = desk.start(["ringlet", "finetune", MODEL, train, *options, "--json", "--output", out])
    printed, _ = results([first, laptop.start(["ringlet", "finetune", "--join"])], 400)
    assert {step["members"] for step in events(printed, "step")} == {2}

    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    expected = greedy(opened(out), tokenizer, chats, MOST_TOKENS)
    right = sum(answer == (f"{t}={n}", True) for answer, (t, n) in zip(expected, pairs, strict=False))
    scores = json.loads(ringlet("evaluate", out, test, "--json"))
    assert scores["base"]["exact"] == 0 and scores["result"]["exact"] == right >= 15
    assert scores["result"]["loss"] < scores["base"]["loss"] / 4
    said = ringlet("chat", out, "--system", SYSTEM, "--prompt", chats[0][1]["content"])
    assert said == f"{expected[0][0]}\n"

    for kind in "merged", "gguf", "mlx":
        ringlet("export", out, "--format", kind, "--output", tmp_path / kind, "--llama-cpp", llama_cpp)
        card = (tmp_path / kind / "README.md").read_text()
        assert f"base_model: {MODEL}" in card and "`train.csv`" in card and "| lr | `0.001` |" in card
    merged = tmp_path / "merged"
    tokenizer = transformers.AutoTokenizer.from_pretrained(merged)
    answers = {
        "peft": expected,
        "transformers": greedy(opened(merged), tokenizer, chats, MOST_TOKENS),
        "llama.cpp": llama_cpp_answers(local, server, tmp_path / "gguf" / "model.gguf", chats),
        "mlx-lm": mlx_answers(base, tmp_path / "mlx", chats, MOST_TOKENS),
    }
    for tool, found in answers.items():
        same = sum(one == other for one, other in zip(found, expected, strict=True))
        print(f"{tool}: {same} of 20 as peft's, of which {right} are right")
        assert same >= 18 and all(stopped for _, stopped in found), (tool, found, expected)
