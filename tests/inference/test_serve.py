"""A real server and a real client."""

import contextlib
import json
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import uvicorn
from helpers import command, predictions, refusal, started

from bert_recipes.checkpoints.sources import restore
from bert_recipes.inference.predictor import Predictor
from bert_recipes.inference.server import Limits, build_app


@contextlib.contextmanager
def serving(predictor, waiting=8):
    server = uvicorn.Server(uvicorn.Config(build_app(predictor, Limits(2000, 3, waiting)), log_config=None))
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
    predictor, busy, done = Predictor(restore(str(trained / "tagger"))), threading.Event(), threading.Event()
    predictor._model.register_forward_pre_hook(lambda *_: busy.set() or (done.wait(60) and None))
    with serving(predictor, waiting=1) as client, ThreadPoolExecutor(1) as pool:
        slow = pool.submit(client.post, "/invocations", json={"inputs": ["w3", ""]})
        assert busy.wait(60)
        statuses = client.get("/ping").status_code, client.post("/invocations", json={"inputs": "w1"}).status_code
        done.set()
        assert statuses == (200, 429)
        assert [[entity["word"] for entity in entities] for entities in slow.result().json()] == [["w3"], []]


def test_bad_input_gets_a_4xx_with_the_reason(trained):
    with serving(Predictor(restore(str(trained / "pretrained")), longest=16)) as client:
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


def test_it_binds_to_loopback_and_names_a_port_that_is_taken(trained, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"127.0.0.1:{port} cannot be served" in refusal(
            capsys, command, "serve", trained / "tagger", "--port", port
        )
