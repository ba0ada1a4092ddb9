"""`prepare(engine="ray")` on a real Ray, which listens on 127.0.0.1 and contacts nothing."""

import json
import os
import signal
import subprocess
import sys
import time

import pyarrow as pa
import pytest
import s3fs
import tokenizers

import infeed
from infeed.text.tokenizer import Bytes

QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_ADDRESS": "local"}
QUIET |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "dummy-token"}  # or Ray would save one in the home folder
TEXTS = [f"text {i} " + "a" * (i % 7) for i in range(300)]

# Each node's workers note their texts. At one text they kill themselves or the driver, once.
SCRIPT = """
import os, signal, sys
import infeed, infeed.readers.reporting
from infeed.text.tokenizer import Bytes
infeed.readers.reporting._QUIET = 0
path, folder, log, victim = sys.argv[1:]
driver = os.getpid()

class Watched(Bytes):
    def encode(self, texts):
        with open(log, "a") as file:
            file.write(f"{os.getpid()} {texts[0]}\\n")
        if victim != "nobody" and texts[0].startswith("text 240 ") and not os.path.exists(log + ".killed"):
            open(log + ".killed", "w").close()
            if victim == "driver":
                os.kill(driver, signal.SIGKILL)
            os._exit(1)
        return super().encode(texts)

infeed.prepare(path, folder, tokenizer=Watched(), engine="ray")
print(os.getpid(), sys.modules["ray"].is_initialized())
"""


@pytest.fixture(scope="module")
def address(s3_options):
    """Of a cluster of two nodes with one core each. They start after the S3 server, to have its environment."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in QUIET.items():
            patch.setenv(name, value)
        import ray
        from ray.cluster_utils import Cluster

        # Unless clusters are off, Ray replaces 127.0.0.1 by the address from which it would reach a public name server.
        # Its API server starts even without a dashboard, and asks the clouds' metadata services where it is.
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
        patch.setattr("ray._private.services.start_api_server", lambda *_, **__: ("", None))
        node = {"num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}, "object_store_memory": 100 << 20}
        node |= {"node_ip_address": "127.0.0.1", "include_dashboard": False}
        cluster = Cluster()
        try:
            for _ in range(2):
                cluster.add_node(**node)
            ray.init(address=cluster.address, _node_ip_address="127.0.0.1")
            assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"] * 2
            yield cluster.address
        finally:
            ray.shutdown()
            cluster.shutdown()


def saved(path, records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def drive(folder, victim, address):
    """The finished driver, and for each of the 30 files that it had tokenised the process and the first text."""
    log = folder / f"{victim}.log"
    for number in range(30):
        saved(folder / "in" / f"{number:02}.jsonl", TEXTS[10 * number :][:10])
    environment = os.environ | QUIET | {"RAY_ADDRESS": address, "RAY_AUTH_MODE": os.getenv("RAY_AUTH_MODE", "token")}
    command = [sys.executable, "-c", SCRIPT, "in", "out", log, victim]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == (-signal.SIGKILL if victim == "driver" else 0), done.stderr
    return done, [line.split(" ", 1) for line in log.read_text().splitlines()]


def assert_whole(folder):
    assert infeed.load(folder / "out").fingerprint == infeed.load(folder / "in", tokenizer="bytes").fingerprint


def test_without_a_cluster_local_processes_do_the_work_and_say_so(tmp_path):
    done, files = drive(tmp_path, "nobody", "local")
    assert "No Ray is running" in done.stderr
    driver, is_left_running = done.stdout.split()[-2:]
    assert is_left_running == "False"
    assert len(files) == 30
    assert driver not in {process for process, _ in files}
    assert "Preparing: " in done.stderr
    assert_whole(tmp_path)


def test_a_worker_that_is_killed_loses_only_its_own_task(address, tmp_path):
    _, files = drive(tmp_path, "worker", address)
    assert len({process for process, text in files if text.startswith("text 240 ")}) == 2
    assert len(files) == 31
    assert_whole(tmp_path)


def test_a_run_continues_after_its_driver_was_killed(address, tmp_path):
    _, before = drive(tmp_path, "driver", address)
    with pytest.raises(ValueError, match="damaged or missing"):
        infeed.load(tmp_path / "out")
    _, files = drive(tmp_path, "nobody", address)
    assert 31 <= len(before) + len(files) <= 33
    assert_whole(tmp_path)


def test_both_nodes_read_a_bucket_and_write_to_it_and_no_token_passes_through_the_driver(
    address, s3, tmp_path, monkeypatch
):
    (url, options), log = s3, tmp_path / "log"
    store, lines = s3fs.S3FileSystem(**options), "".join(json.dumps(f"{i} " + "a" * 2000) + "\n" for i in range(5000))

    class Watched(Bytes):
        def encode(self, texts):
            import ray

            with log.open("a") as file:
                file.write(f"{ray.get_runtime_context().get_node_id()} {len(texts)}\n")
            # A worker that is ready could do all five tasks while the other node still starts its own.
            deadline = time.monotonic() + 60
            while texts[0] != "one more" and len(set(log.read_text().split()[::2])) < 2:
                assert time.monotonic() < deadline, "The other node got no task."
                time.sleep(0.05)
            return super().encode(texts)

    def prepared():
        infeed.prepare(f"{url}/raw", f"{url}/out", tokenizer=Watched(), engine="ray", storage_options=options)
        nodes, counts = zip(*map(str.split, log.read_text().splitlines()), strict=True)
        log.unlink()
        return len(set(nodes)), sum(map(int, counts))

    store.pipe_file(f"{url}/raw/0.jsonl", lines.encode())
    with monkeypatch.context() as patch:
        patch.setattr("infeed.store.writer.Writer.add", None)
        patch.setattr("infeed.store.writer.describe", None)
        assert prepared() == (2, 5000)
        store.pipe_file(f"{url}/raw/1.jsonl", b'"one more"\n')
        assert prepared() == (1, 1)
    expected = infeed.load([*map(json.loads, lines.splitlines()), "one more"], tokenizer="bytes")
    assert infeed.load(f"{url}/out", storage_options=options).fingerprint == expected.fingerprint


def test_a_folder_that_the_workers_cannot_reach_is_written_by_the_driver(address, tmp_path):
    path = saved(tmp_path / "a.jsonl", TEXTS)
    with pytest.warns(UserWarning, match="where every node finds them"):
        folder = infeed.prepare(path, f"memory://{tmp_path}/out", tokenizer="bytes", engine="ray")
    assert len(infeed.load(folder)) == len(TEXTS)


def words():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "text": 1, "<": 2, "s": 3, ">": 4}, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.encode_special_tokens = True
    return tokenizer


@pytest.mark.filterwarnings("ignore:Skipped")
@pytest.mark.parametrize("kind", ["small files", "chats", "table", "aligned"])
def test_the_folder_is_that_of_a_local_run(kind, address, tmp_path, monkeypatch):
    monkeypatch.setattr("infeed.readers.input._LEAST_SPAN", 1024)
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
