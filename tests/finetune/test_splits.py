"""Folders and data sets: which rows are trained on, which are held out, and how many are read."""

import gzip
import io
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from ringlet._finetune import data
from ringlet._finetune.data import rows
from tests.finetune import tiny
from tests.finetune.encoded import encode, shown


def write(folder, files):
    """Each file has a row for each word."""
    for name, words in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        text = "".join(json.dumps({"text": word}) + "\n" for word in words.split())
        (folder / name).write_text(text if name.endswith(".jsonl") else words)
    return str(folder)


def words(source):
    return [" ".join(record.text for record in part) for part in (source.training, source.validation)]


@pytest.mark.parametrize(
    ("files", "options", "expected", "said"),
    [
        (
            {"a.jsonl": "a", "b.csv": "text\nb", "dev.jsonl": "v", "README.md": "r"},
            {},
            ["a b", "v"],
            "held out",
        ),
        ({"train.jsonl": "a", "valid.jsonl": "", "test.jsonl": "t"}, {}, ["a", ""], "`test` is not read"),
        (
            {"train/1.jsonl": "a", "eval/1.jsonl": "v", "old.jsonl": "o"},
            {},
            ["a", "v"],
            "`other` is not read",
        ),
        ({"train.jsonl": "a", "valid.jsonl": "v"}, {"data_split": "valid"}, ["v", ""], "`train` is not read"),
        ({"test.jsonl": "t"}, {}, ["t", ""], "`test` is trained on"),
        ({"en/a.jsonl": "a", "fr/a.jsonl": "b"}, {"subset": "fr"}, ["b", ""], "`text`"),
        ({"a.jsonl": "a b", "b.jsonl": "c d"}, {"max_examples": 3}, ["a b c", ""], "first 3 rows"),
        ({"blood test.txt": "a", "log.md": "b", "val.txt": "v", "c.pdf": ""}, {}, ["a b", "v"], "`c.pdf`"),
    ],
)
def test_a_folder_is_split_by_its_names(tmp_path, files, options, expected, said):
    source = data.load(write(tmp_path, files), **options)
    assert words(source) == expected and said in " ".join(source.notes)


def test_a_data_sets_card_names_its_subsets_and_splits(tmp_path):
    splits = "[{split: train_sft, path: NAME1.jsonl}, {split: validation, path: NAME2.jsonl}]"
    configs = [
        f"- {{config_name: {name}, data_files: {splits.replace('NAME', name)}}}" for name in ("en", "fr")
    ]
    files = {f"{name}{part}.jsonl": f"{name}{part}" for name in ("en", "fr") for part in (1, 2)}
    folder = write(tmp_path, files | {"README.md": "\n".join(["---", "configs:", *configs, "---"])})
    assert words(data.load(folder, subset="fr")) == ["fr1", "fr2"]
    for subset in None, "de":
        with pytest.raises(ValueError, match="with --subset: 'en', 'fr'"):
            data.load(folder, subset=subset)
    with pytest.raises(
        ValueError, match="--data-split must name one of its splits: `train_sft`, `validation`"
    ):
        data.load(folder, subset="en", data_split="test")


def test_a_fault_names_its_file(tmp_path):
    with pytest.raises(ValueError, match=r"b\.csv, line 3: it has more cells"):
        data.load(write(tmp_path, {"a.jsonl": "a", "b.csv": "text,id\na,1\nb,2,3"}))


def test_a_class_is_trained_by_its_name(tmp_path):
    import datasets

    table = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [1, 0]})
    table.cast_column("label", datasets.ClassLabel(names=["no", "yes"])).to_parquet(tmp_path / "a.parquet")
    source = data.load(str(tmp_path / "a.parquet"), columns="prompt=text,completion=label")
    assert [record.messages[1]["content"] for record in source.training] == ["yes", "no"]


def test_no_copy_of_a_held_out_row_is_trained_on(tmp_path):
    tokenizer = tiny.tokenizer()

    def texts(dataset):
        return [
            [example.text.removesuffix("<|end|>") for example in shown(part, tokenizer)]
            for part in dataset[:2]
        ]

    folder = write(tmp_path, {"a.jsonl": "a b b c", "b.jsonl": "b d"})
    dataset = encode(data.load(f"{folder}/a.jsonl", validation=f"{folder}/b.jsonl"), tokenizer)
    assert texts(dataset) == [["a", "c"], ["b", "d"]] and dataset.dropped == 2
    with pytest.raises(ValueError, match="every row is also in the validation data"):
        encode(data.load(f"{folder}/a.jsonl", validation=f"{folder}/a.jsonl"), tokenizer)

    # A few rows, each repeated to give it weight, are not all lost to the held-out share.
    training, held = texts(encode([{"text": f"row {number % 20}"} for number in range(600)], tokenizer))
    assert (len(training), len(held)) == (570, 1) and held[0] not in training
    assert texts(encode([{"text": "a"}] * 30, tokenizer)) == [["a"] * 30, []]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "wrapped.json", "a.csv", "a.txt"])
def test_max_examples_gets_past_the_limit_on_size(tmp_path, monkeypatch, name):
    table = [{"text": f"row {number}"} for number in range(5000)]
    contents = {
        "a.jsonl": "\n".join(map(json.dumps, table)),
        "a.json": json.dumps(table),
        "wrapped.json": json.dumps({"version": 1, "data": table, "end": True}, indent=1),
    }
    (tmp_path / name).write_text(contents.get(name) or "\n".join(["text", *(row["text"] for row in table)]))
    monkeypatch.setattr(rows, "MAX_ROW_BYTES", 100)
    assert len(data.load(str(tmp_path / name)).training) == (1 if name == "a.txt" else 5000)
    monkeypatch.setattr(rows, "MAX_BYTES", 10_000)
    with pytest.raises(ValueError, match="Take a part of it with --max-examples"):
        data.load(str(tmp_path / name))
    dataset = encode(data.load(str(tmp_path / name), max_examples=20), tiny.tokenizer(), max_length=16)
    assert (len(dataset.training), len(dataset.validation)) == (19, 1)


@pytest.mark.parametrize(
    ("name", "start", "filling"),
    [
        ("a.jsonl", '{"text": "a"}\n{"ids": [', "[],"),
        ("a.json", '[\n{"text": "', "abc"),
        ("a.csv", "text\n", "abc"),
    ],
)
def test_a_huge_row_is_refused_without_being_read_to_its_end(tmp_path, monkeypatch, name, start, filling):
    monkeypatch.setattr(rows, "MAX_ROW_BYTES", 1000)
    (tmp_path / name).write_text(start + filling * 100_000 + "\0")
    with pytest.raises(ValueError, match="line 2: it is larger than the limit"):
        data.load(str(tmp_path / name))


def test_a_data_set_on_a_stand_in_for_the_hub(tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(
        pyarrow.table({"question": ["v"] * 150, "answer": ["w"] * 150}), held := io.BytesIO()
    )
    card = "---\nconfigs:\n- config_name: default\n  data_files:\n"
    card += "  - {split: train, path: train.jsonl.gz}\n  - {split: validation, path: valid.jsonl}\n---\n"
    lines = b'{"question": "a", "answer": "007"}\n{"question": "b", "answer": null}\n'
    (private := tmp_path / "private.jsonl").write_bytes(lines)
    sets = {
        "lines": {
            "README.md": card.encode(),
            "train.jsonl.gz": gzip.compress(lines),
            "valid.jsonl": lines * 75,
        },
        "table": {"train.parquet": held.getvalue()},
        "nosy": {"README.md": f"---\nconfigs:\n- {{config_name: a, data_files: {private}}}\n---\n".encode()},
    }

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = unquote(urlsplit(self.path).path).split("/")
            files, status = next((files for name, files in sets.items() if name in parts), {}), 200
            listing = [{"type": "file", "path": n, "size": len(b), "oid": "0" * 40} for n, b in files.items()]
            headers = {"X-Repo-Commit": "1" * 40, "ETag": "2" * 40}
            if parts[1] == "api":
                about = {
                    "id": "/".join(parts[3:5]),
                    "sha": "1" * 40,
                    "siblings": [{"rfilename": n} for n in files],
                }
                asked = unquote(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
                found = [entry for entry in listing if entry["path"] in asked or "tree" in parts]
                body = json.dumps(found if {"tree", "paths-info"} & set(parts) else about).encode()
            elif (body := files.get(parts[-1])) is None:
                status, body, headers["X-Error-Code"] = 404, b"", "EntryNotFound"
            elif span := self.headers.get("Range"):
                first, last = span.removeprefix("bytes=").split("-")
                status, body = 206, body[int(first) : int(last or len(body)) + 1]
            self.send_response(status)
            for header in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

        do_HEAD = do_POST = do_GET

    program = (
        "from ringlet._finetune import data\n"
        "for source in data.load('some/lines'), data.load('some/table', max_examples=3):\n"
        "    print([row.messages[1]['content'] for row in source.training], len(source.validation))\n"
        "data.load('some/nosy')"
    )
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}",
            "HF_HOME": str(tmp_path),
            "NO_PROXY": "*",
        }
        env |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
        result = subprocess.run(
            [sys.executable, "-c", program], env=env, capture_output=True, text=True, timeout=100
        )
        hub.shutdown()
    assert result.stdout == "['007', ''] 100\n['w', 'w', 'w'] 0\n", result.stderr
    assert "\nValueError: some/nosy: " in result.stderr
