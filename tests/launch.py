"""Starting real processes on loopback, as torchrun would."""

import json
import os
import socket
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def loopback_store():
    """The store in which torch's ranks meet. Left to rank 0, it would listen on every address."""
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    return TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


@contextmanager
def started(script, processes, *args, env=None):
    """Yield the running processes. Each has `.output()`, which gives what it has printed to stdout and stderr."""
    store = loopback_store()
    shared = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "COORDINATOR": f"127.0.0.1:{free_port()}",  # for JAX
        "GLOO_SOCKET_IFNAME": "lo",
        "WORLD_SIZE": str(processes),
        "LOCAL_WORLD_SIZE": str(processes),
        "JAX_NUM_CPU_DEVICES": "4",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
    }
    running = []
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(processes):
                logs = [Path(folder, f"{rank}.{name}") for name in ("out", "err")]
                with logs[0].open("w") as out, logs[1].open("w") as err:
                    own = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} | (env or {})
                    command = [sys.executable, str(script), *map(str, args)]
                    running.append(subprocess.Popen(command, env=own, stdin=subprocess.DEVNULL, stdout=out, stderr=err))
                running[-1].output = lambda logs=logs: [log.read_text() for log in logs]
            yield running
        finally:
            for process in running:
                process.kill()
                process.wait()


def finish(running, timeout=300):
    """Wait for the processes to succeed, and return what each printed. A failure ends the wait at once."""
    for _ in range(timeout * 10):
        for process in running:
            assert not process.poll(), "\n".join(process.output())
        waiting = [process for process in running if process.returncode is None]
        if not waiting:
            return [process.output()[0] for process in running]
        try:
            waiting[0].wait(0.1)
        except subprocess.TimeoutExpired:
            continue
    raise TimeoutError("\n".join(running[0].output()))


def launch(script, processes, *args, env=None):
    """Run `script` on that many ranks, and return the last line of JSON that each printed."""
    with started(script, processes, *args, env=env) as running:
        printed = finish(running)
    return [_last_json(out) for out in printed]


def _last_json(printed):
    for line in reversed(printed.splitlines()):
        with suppress(ValueError):
            return json.loads(line)
    raise AssertionError(f"No JSON in: {printed}")
