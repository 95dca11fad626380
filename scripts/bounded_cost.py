"""Runs fine-tuning, predict and the server on huge inputs under a memory cap: `python scripts/bounded_cost.py MODEL`.

MODEL is a small masked-LM model. It needs Linux.
"""

import contextlib
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import requests

CAP = 2 * 2**30  # Bytes of data that a process may have.
LONG = "the kettle hums near a lamp " * 36_000  # A million characters.
MASKED_LINES = 20_000
CLIENTS = 640


def start(*words: object) -> subprocess.Popen[str]:
    command = [Path(sys.executable).parent / "bert-recipes", *map(str, words)]
    return subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (CAP, CAP)),
    )


def finish(title: str, process: subprocess.Popen[str]) -> None:
    assert process.stdout
    for _ in process.stdout:
        pass
    _, status, usage = os.wait4(process.pid, 0)
    print(f"{title}: status {os.waitstatus_to_exitcode(status)}, peak {usage.ru_maxrss / 2**20:.2f} GiB", flush=True)


@contextlib.contextmanager
def timed(title: str) -> Iterator[None]:
    began = time.monotonic()
    yield
    print(f"{title}: {time.monotonic() - began:.1f} s", flush=True)


@contextlib.contextmanager
def serving(model: object) -> Iterator[int]:
    """Yields the port. The server is ended while an upload is still open."""
    server = start("serve", model, "--port", 0, "--max_body_bytes", 10_000_000)
    assert server.stdout
    port = int(server.stdout.readline().split()[3].rstrip(",").rpartition(":")[2])
    yield port
    with send(port, "never whole", missing=1), timed("  from SIGTERM to the end"):
        post(port, "[MASK]")
        server.terminate()
        finish(f"serve {Path(str(model)).name}", server)


def post(port: int, inputs: object, **more: object) -> int:
    return requests.post(
        f"http://127.0.0.1:{port}/invocations", json={"inputs": inputs, **more}, timeout=600
    ).status_code


def send(port: int, inputs: object, missing: int = 0) -> socket.socket:
    body = json.dumps({"inputs": inputs})
    connection = socket.create_connection(("127.0.0.1", port))
    head = f"POST /invocations HTTP/1.1\r\nHost: here\r\nContent-Length: {len(body) + missing}\r\n\r\n"
    connection.sendall((head + body).encode())
    return connection


def main(model: str, folder: Path) -> None:
    pairs, masked, run = folder / "pairs.jsonl", folder / "masked.txt", folder / "classifier"
    pairs.write_text("".join(json.dumps({"text": LONG, "text_pair": LONG, "label": n % 2}) + "\n" for n in range(10)))
    masked.write_text("the [MASK] hums near a [MASK]\n" * MASKED_LINES)
    keys = [f"load_path={model}", f"train_file={pairs}", f"eval_file={pairs}", f"save_folder={run}", "max_duration=1ba"]
    finish(
        "fine-tune on 10 pairs of a million characters each",
        start("train", "classification", *keys, "global_train_batch_size=4"),
    )
    finish("predict on them", start("predict", run, "--file", pairs))
    finish(f"fill the masks of {MASKED_LINES:,} lines", start("predict", model, "--file", masked, "--json"))
    with serving(run) as port:
        with timed("  a pair of 4 million characters each"):
            print(f"  status {post(port, {'text': LONG * 4, 'text_pair': LONG * 4})}")
        with timed(f"  {CLIENTS} stalled uploads of 100 kB, until all are dropped"):
            for connection in [send(port, LONG[:100_000], missing=1) for _ in range(CLIENTS)]:
                with connection:
                    assert connection.recv(12) == b"HTTP/1.1 408"
    with serving(model) as port:
        print(
            f"  100 candidates for 9 MB of text: status {post(port, '[MASK] ' + LONG * 9, parameters={'top_k': 100})}"
        )
        with timed(f"  a request after {CLIENTS} clients have sent 64 texts and left"):
            for _ in range(CLIENTS):
                send(port, ["[MASK] " + LONG[:2000]] * 64).close()
            print(f"  status {post(port, '[MASK]')}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
