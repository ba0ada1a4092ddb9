"""`prepare(engine="ray")` on a real Ray, which listens on 127.0.0.1 and contacts nothing."""

import json
import os
import signal
import subprocess
import sys

import pyarrow as pa
import pytest
import tokenizers

import infeed

QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_ADDRESS": "local"}
QUIET |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "dummy-token"}  # or Ray would save one in the home folder
TEXTS = [f"text {i} " + "a" * (i % 7) for i in range(300)]

# Notes the process and the first text of each block. At the text given, it kills its worker or its driver, once.
SCRIPT = """
import os, signal, sys, warnings
import infeed, infeed.readers.lines, infeed.readers.reporting
from infeed.store.writer import Writer
from infeed.text.tokenizer import Bytes
infeed.readers.lines.ROWS_AT_ONCE, infeed.readers.reporting._QUIET = 3, 0
path, folder, log, victim = sys.argv[1:]

class Watched(Bytes):
    def encode(self, texts):
        with open(log, "a") as file:
            file.write(f"{os.getpid()} {texts[0]}\\n")
        if victim == "worker" and texts[0].startswith("text 150 ") and not os.path.exists(log + ".killed"):
            open(log + ".killed", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().encode(texts)

def add(writer, table, where, add=Writer.add):
    if victim == "driver" and where.endswith("line 211"):
        os.kill(os.getpid(), signal.SIGKILL)
    add(writer, table, where)

Writer.add = add
infeed.prepare(path, folder, tokenizer=Watched(), engine="ray")
print(os.getpid(), sys.modules["ray"].is_initialized())
"""


@pytest.fixture(scope="module")
def address():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in QUIET.items():
            patch.setenv(name, value)
        import ray

        # Unless clusters are off, Ray replaces 127.0.0.1 by the address from which it would reach a public name server.
        # Its API server starts even without a dashboard, and asks the clouds' metadata services where it is.
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        patch.setattr("ray._private.services.start_api_server", lambda *_, **__: ("", None))
        resources = {"num_cpus": 2, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 100 << 20}
        ray.init(address="local", include_dashboard=False, _node_ip_address="127.0.0.1", **resources)
        try:
            assert ray.nodes()[0]["NodeManagerAddress"] == "127.0.0.1"
            yield ray.get_runtime_context().gcs_address
        finally:
            ray.shutdown()


def saved(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def drive(folder, victim, address):
    """The finished driver, and for each block that it had tokenised the process and the first text."""
    log = folder / f"{victim}.log"
    arguments = [saved(folder / "a.jsonl", TEXTS), folder / "out", log, victim]
    environment = os.environ | QUIET | {"RAY_ADDRESS": address}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, *arguments], env=environment, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == (-signal.SIGKILL if victim == "driver" else 0), done.stderr
    return done, [line.split(" ", 1) for line in log.read_text().splitlines()]


def assert_whole(folder):
    assert infeed.load(folder / "out").fingerprint == infeed.load(folder / "a.jsonl", tokenizer="bytes").fingerprint


def test_without_a_cluster_local_processes_do_the_work_and_say_so(tmp_path):
    done, blocks = drive(tmp_path, "nobody", "local")
    assert "No Ray is running" in done.stderr
    driver, is_left_running = done.stdout.split()[-2:]
    assert is_left_running == "False"
    assert len(blocks) == 100
    assert driver not in {process for process, _ in blocks}
    assert "Preparing: " in done.stderr
    assert_whole(tmp_path)


def test_one_file_is_split_among_the_workers_and_outlives_one_of_them(address, tmp_path):
    _, blocks = drive(tmp_path, "worker", address)
    assert len({process for process, text in blocks if text.startswith("text 150 ")}) == 2
    assert_whole(tmp_path)


def test_a_run_continues_after_its_driver_was_killed(address, tmp_path):
    drive(tmp_path, "driver", address)
    with pytest.raises(ValueError, match="damaged or missing"):
        infeed.load(tmp_path / "out")
    _, blocks = drive(tmp_path, "nobody", address)
    assert 30 <= len(blocks) < 50
    assert_whole(tmp_path)


def words():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "text": 1, "<": 2, "s": 3, ">": 4}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.encode_special_tokens = True
    return tokenizer


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("kind", ["small files", "chats", "table", "aligned"])
def test_the_folder_is_that_of_a_local_run(kind, address, tmp_path, monkeypatch):
    monkeypatch.setattr("infeed.readers.lines.ROWS_AT_ONCE", 16)
    monkeypatch.setattr("infeed.readers.records.ROWS_AT_ONCE", 16)
    if kind == "small files":
        for i in range(20):
            saved(tmp_path / "in" / f"{i:02}.jsonl", [{"text": f"<s> {text}", "n": i} for text in TEXTS[i::20]])
        data, options = tmp_path / "in", {"tokenizer": words()}
    elif kind == "chats":
        turns = [[{"role": "user", "content": "q"}, {"role": "assistant", "content": text}] * 2 for text in TEXTS]
        data = saved(tmp_path / "a.jsonl", [{"messages": chat if i % 50 else 7} for i, chat in enumerate(turns)])
        template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
        template += "{% if add_generation_prompt %}<assistant>{% endif %}"
        options = {"tokenizer": "bytes", "chat_template": template, "each_turn": True, "on_error": "skip"}
    elif kind == "table":
        data, options = pa.table({"text": TEXTS, "tags": [[text] for text in TEXTS]}), {"tokenizer": "bytes"}
    else:
        data, options = {name: saved(tmp_path / f"{name}.txt", TEXTS) for name in "ab"}, {"tokenizer": "bytes"}
    local, spread = (infeed.prepare(data, tmp_path / engine, engine=engine, **options) for engine in ("local", "ray"))
    assert infeed.load(spread).fingerprint == infeed.load(local).fingerprint
    assert (spread / "infeed.json").read_bytes() == (local / "infeed.json").read_bytes()
    assert sys.modules["ray"].is_initialized()


def test_a_bad_record_raises_as_it_does_locally(address, tmp_path):
    path = saved(tmp_path / "a.jsonl", [{"text": "a"}, {"text": 3}])
    with pytest.raises(ValueError, match=r"^\S+a.jsonl, line 2: field 'text' is 3"):
        infeed.prepare(path, tmp_path / "out", tokenizer="bytes", engine="ray")
