"""A real server and a real client."""

import contextlib
import json
import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
import torch
import uvicorn
from helpers import BIN, command, predictions, refusal, started

from bert_recipes.cli.container import enter
from bert_recipes.encoders.loading import restore
from bert_recipes.inference.serving.requests import Limits
from bert_recipes.inference.serving.server import build_app, build_server
from bert_recipes.tasks.mask_filler import MaskFiller
from bert_recipes.tasks.tagger import Tagger

LINES = {"content-type": "application/jsonlines"}


def serving(predictor, waiting=8):
    return client_of(build_app(predictor, Limits(2000, 3, waiting)))


@contextlib.contextmanager
def client_of(app, header_seconds=60):
    server = build_server(app, header_seconds, log_config=None)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            with httpx.Client(
                base_url=f"http://127.0.0.1:{listener.getsockname()[1]}", timeout=60, trust_env=False
            ) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def test_the_containers_server_answers_as_predict_does_under_load(trained, capsys):
    command("export", trained / "classifier", "ml/model")
    texts = [f"w{number} w{number + 1}" for number in range(24)]
    expected = predictions(capsys, "ml/model", *texts, "--batch_size", 1)
    env = {"BERT_RECIPES_ML_ROOT": "ml", "BERT_RECIPES_HOST": "127.0.0.1", "SAGEMAKER_BIND_TO_PORT": "0"}
    with started(sys.executable, "-m", "bert_recipes.cli.container", "serve", env=env) as server:
        address = next(line for line in server.stdout if line.startswith("Serving")).split()[3].rstrip(",")
        with httpx.Client(base_url=address, timeout=60, trust_env=False) as client, ThreadPoolExecutor(8) as pool:
            assert client.get("/ping").status_code == 200
            answers = list(pool.map(lambda text: client.post("/invocations", json={"inputs": text}).json(), texts))
        server.terminate()
        assert "Traceback" not in server.communicate(timeout=30)[0]
    assert [(a["label"], pytest.approx(a["score"])) for (a,) in answers] == [(e["label"], e["score"]) for e in expected]


def test_it_pings_while_busy_and_refuses_past_its_queue(trained):
    predictor, busy, done = Tagger(restore(str(trained / "tagger"))), threading.Event(), threading.Event()
    predictor.runtime.trained.model.register_forward_pre_hook(lambda *_: busy.set() or (done.wait(60) and None))
    with serving(predictor, waiting=1) as client, ThreadPoolExecutor(1) as pool:
        slow = pool.submit(client.post, "/invocations", json={"inputs": ["w3", ""]})
        assert busy.wait(60)
        statuses = client.get("/ping").status_code, client.post("/invocations", json={"inputs": "w1"}).status_code
        done.set()
        assert statuses == (200, 429)
        assert [[entity["word"] for entity in entities] for entities in slow.result().json()] == [["w3"], []]


def test_bad_input_gets_a_4xx_with_the_reason(trained):
    with serving(MaskFiller(restore(str(trained / "pretrained")), longest=16)) as client:
        for body, status, reason in (
            (b"{", 400, "not JSON"),
            (b"\xff\xfe\xfd", 400, "not JSON"),
            (b"[" * 1500, 400, "not JSON"),
            (iter([b" " * 1500] * 2), 413, "2,000 bytes"),
            ({"text": "w1"}, 400, "no inputs"),
            ({"inputs": ["[MASK]", 7]}, 400, "Input 2 is not a text"),
            ({"inputs": ["[MASK]"] * 4}, 413, "the limit is 3"),
            ({"inputs": "w1"}, 400, "has no [MASK]"),
            ({"inputs": {"text": "[MASK]", "text_pair": "w1"}}, 400, "not a pair"),
            ({"inputs": "[MASK]", "parameters": {"top_k": True}}, 400, "whole number"),
            ({"inputs": "[MASK]", "parameters": {"top_k": 101}}, 413, "limit of 100"),
            ({"inputs": "[MASK]", "parameters": {"targets": []}}, 400, "no effect"),
        ):
            response = client.post("/invocations", content=json.dumps(body) if isinstance(body, dict) else body)
            assert (response.status_code, reason in response.json()["error"]) == (status, True), response.text
        assert client.post("/invocations", content="w1", headers={"content-type": "text/csv"}).status_code == 415
        response = client.post(
            "/invocations", content=json.dumps({"inputs": "[MASK] \ud800" + " w1" * 20, "parameters": {"top_k": 2}})
        )
        assert (len(response.json()), response.headers["X-Inputs-Cut"]) == (2, "1")


def test_each_json_line_is_answered_as_it_would_be_alone(trained):
    bodies = [{"inputs": "w1 [MASK]"}, {"inputs": ["[MASK] w7"]}, {"inputs": "[MASK]", "parameters": {"top_k": 2}}]
    lines = [json.dumps(body) for body in bodies]
    with serving(MaskFiller(restore(str(trained / "pretrained")), batch_size=1)) as client:
        alone = [client.post("/invocations", json=body).text for body in bodies]
        response = client.post("/invocations", content="\r\n".join(lines) + "\n", headers=LINES)
        assert response.text == "".join(f"{answer}\n" for answer in alone)
        assert response.headers["content-type"] == "application/jsonlines"
        for content, headers, status, reason in (
            ([lines[0], "", lines[1]], LINES, 400, "Line 2: The body is not JSON"),
            ([lines[0], lines[2], '{"inputs": "w1"}'], LINES, 400, "Input 3 has no [MASK]"),
            (lines * 2, LINES, 413, "There are 6 inputs"),
            (lines, {}, 400, "as application/jsonlines"),
        ):
            response = client.post("/invocations", content="\n".join(content), headers=headers)
            assert (response.status_code, reason in response.json()["error"]) == (status, True), response.text


@pytest.fixture
def hosted(trained, monkeypatch):
    """Runs the image's `serve` in this process, and returns the app that it would have served."""
    Path("ml").mkdir()
    Path("ml/model").symlink_to(trained / "classifier")
    for name, value in (
        ("BERT_RECIPES_ML_ROOT", "ml"),
        ("BERT_RECIPES_HOST", "127.0.0.1"),
        ("SAGEMAKER_BIND_TO_PORT", "0"),
    ):
        monkeypatch.setenv(name, value)

    def start(arguments=("serve",)):
        apps = []
        with monkeypatch.context() as patch:
            patch.setattr(uvicorn.Server, "run", lambda server, sockets: apps.append(server.config.app))
            enter([*map(str, arguments)])
        return apps[0]

    return start


def test_batch_transform_gets_a_line_for_each_line_of_its_6_mb(hosted, trained, monkeypatch, capsys):
    texts = [f"w{number % 90} w{number // 90}" for number in range(1500)]
    body = "".join(json.dumps({"inputs": text}).ljust(4193) + "\n" for text in texts)
    assert 6e6 < len(body) <= 6 * 2**20
    monkeypatch.setenv("SAGEMAKER_BATCH", "true")
    monkeypatch.setenv("BERT_RECIPES_SERVE_FLAGS", "--task embed --device 'cpu'")
    with client_of(hosted()) as client:
        lines = client.post("/invocations", content=body, headers=LINES).text.splitlines()
    expected = predictions(capsys, trained / "classifier", *texts, "--task", "embed")
    torch.testing.assert_close([*map(json.loads, lines)], expected, atol=1e-5, rtol=0)
    monkeypatch.setenv("SAGEMAKER_MAX_PAYLOAD_IN_MB", "20")
    with client_of(hosted()) as client:
        assert client.get("/ping").json()["max_body_bytes"] == 20 * 2**20
    for flags, message in (("--tsak embed", "Did you mean '--task'"), ("--task 'embed", "cannot be read")):
        monkeypatch.setenv("BERT_RECIPES_SERVE_FLAGS", flags)
        assert message in refusal(capsys, hosted)


@pytest.mark.skipif(torch.cuda.is_available(), reason="PyTorch can use this machine's GPU")
def test_a_gpu_that_torch_cannot_drive_stops_an_endpoint_and_is_a_notice_elsewhere(hosted, monkeypatch, capsys):
    Path("nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA A10G'\n")
    Path("nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    error = refusal(capsys, hosted)
    assert all(words in error for words in ("This machine has NVIDIA A10G", "--device cpu", "InferenceAmiVersion"))
    assert "NVIDIA A10G" in refusal(capsys, command, "predict", "ml/model", "w1", "--device", "gpu")
    command("predict", "ml/model", "w1")
    assert "The model runs on the CPU. This machine has NVIDIA A10G" in capsys.readouterr().err
    monkeypatch.setenv("BERT_RECIPES_SERVE_FLAGS", "--device cpu")
    hosted()
    assert capsys.readouterr().out.endswith("on cpu\n")


def test_it_binds_to_loopback_and_names_a_port_that_is_taken(trained, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port} cannot be served" in refusal(
            capsys, command, "serve", trained / "tagger", "--port", port
        )


def address_of(client):
    return client.base_url.host, client.base_url.port


def request_for(inputs):
    body = json.dumps({"inputs": inputs})
    return f"POST /invocations HTTP/1.1\r\nHost: here\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()


def test_stalled_uploads_are_dropped(trained):
    app = build_app(Tagger(restore(str(trained / "tagger"))), Limits(2000, 3, 8, upload_seconds=0.2))
    with client_of(app, header_seconds=0.2) as client:
        for sent, answer in ((b"", b""), (request_for("w1")[:30], b""), (request_for("w1")[:-3], b"HTTP/1.1 408")):
            with socket.create_connection(address_of(client), 60) as connection:
                connection.sendall(sent)
                assert connection.makefile("rb").read()[:12] == answer


def test_no_work_is_done_for_clients_that_have_left(trained):
    predictor = Tagger(restore(str(trained / "tagger")), batch_size=1)
    batches, busy, done = [], threading.Event(), threading.Event()

    def hold(_, __, inputs):
        batches.append(inputs["input_ids"].shape[1])
        busy.set()
        done.wait(60)

    predictor.runtime.trained.model.register_forward_pre_hook(hold, with_kwargs=True)
    with serving(predictor, waiting=2) as client:
        with socket.create_connection(address_of(client)) as one, socket.create_connection(address_of(client)) as two:
            one.sendall(request_for(["w1 w2 w3"] * 3))
            assert busy.wait(60)
            two.sendall(request_for("w1 w2"))
            client.get("/ping")
        for _ in range(5):  # Each is a turn of the server's loop, which so gets to see that both have left.
            client.get("/ping")
        done.set()
        assert client.post("/invocations", json={"inputs": "w1"}).status_code == 200
    assert batches == [5, 3]


@pytest.mark.parametrize(("run", "kind"), [("pretrained", MaskFiller), ("tagger", Tagger)])
def test_an_answer_has_a_limit(trained, run, kind):
    with client_of(build_app(kind(restore(str(trained / run))), Limits(2000, 3, 8, answer_bytes=1000))) as client:
        assert client.post("/invocations", json={"inputs": "[MASK] w3"}).status_code == 200
        answer = client.post("/invocations", json={"inputs": "[MASK]" + " w3 w1" * 100})
        assert (answer.status_code, "over the limit of 1,000 bytes" in answer.json()["error"]) == (413, True)


def test_sigterm_does_not_wait_for_an_upload(trained):
    with started(BIN / "bert-recipes", "serve", trained / "tagger", "--port", 0, "--upload_timeout", 999) as server:
        address = next(line for line in server.stdout if line.startswith("Serving")).split()[3].rstrip(",")
        with (
            httpx.Client(base_url=address, timeout=60, trust_env=False) as client,
            socket.create_connection(address_of(client), 60) as connection,
        ):
            connection.sendall(request_for("w1")[:-3])
            client.get("/ping")
            server.terminate()
            assert "Traceback" not in server.communicate(timeout=60)[0]
            assert connection.recv(12) == b"HTTP/1.1 503"
