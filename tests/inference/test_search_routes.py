"""The usual protocols, through the real `openai` client, and the manual's page on search."""

import contextlib
import random
import re
import shlex
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import numpy as np
import openai
import pytest
from helpers import BIN, FAST, ROOT, WORDS, command, finetune, refusal, started, write_lines
from inference.test_serve import client_of
from prometheus_client.parser import text_string_to_metric_families
from tasks.cases import pairs, write_rows

import bert_recipes
from bert_recipes.encoders.loading import restore
from bert_recipes.inference.serving.requests import Limits
from bert_recipes.inference.serving.server import build_app
from bert_recipes.tasks.catalog import predictor_for

TEXTS = ["w1", "w2 w3 w4 w5 w6 w7 w8", "w30 w61"]


@pytest.fixture(scope="module")
def models(tmp_path_factory, trained):
    folder = tmp_path_factory.mktemp("search")
    keys = [f"train_file={write_rows(folder / 'train.jsonl', pairs(24))}", "max_duration=2ba", "max_seq_len=16"]
    for recipe, key in (("embedding", "task.query_prompt=w5 "), ("reranking", "task.margin=null")):
        finetune(trained / "pretrained", *keys, key, f"save_folder={folder / recipe}", recipe=recipe)
    return folder


def predictor_of(model):
    trained = restore(str(model))
    return predictor_for(trained)(trained)


@contextlib.contextmanager
def clients(predictor, key=None):
    with client_of(build_app(predictor, Limits(100_000, 600, 32), key)) as plain:
        address = str(plain.base_url.join("/v1"))
        with openai.OpenAI(base_url=address, api_key=key or "none", max_retries=0) as client:
            yield plain, client


def vectors(answer):
    assert [entry.index for entry in answer.data] == [*range(len(answer.data))]
    return np.array([entry.embedding for entry in answer.data])


def test_openais_client_gets_the_vectors_of_predict(models):
    plain, queries = (
        np.array(bert_recipes.predict(models / "embedding", TEXTS, role=role)) for role in (None, "query")
    )
    with clients(predictor_of(models / "embedding")) as (_, client):
        create = client.embeddings.create
        assert [model.id for model in client.models.list()] == ["embedding", "embedding:query", "embedding:document"]
        answer = create(model="text-embedding-3-small", input=TEXTS)
        assert (answer.model, answer.usage.prompt_tokens, answer.usage.total_tokens) == ("embedding", 16, 16)
        for found, wanted in (
            (answer, plain),
            (create(model="any", input=TEXTS[1], encoding_format="float"), plain[1:2]),
            (create(model="any", input=TEXTS * 200), np.tile(plain, (200, 1))),
            (create(model="embedding:query", input=TEXTS), queries),
            (create(model="any", input=TEXTS, extra_body={"input_type": "search_query"}), queries),
            (
                create(model="any", input=TEXTS, dimensions=4),
                plain[:, :4] / np.linalg.norm(plain[:, :4], axis=1)[:, None],
            ),
        ):
            np.testing.assert_allclose(vectors(found), wanted, atol=1e-5)
        for arguments, message in (
            ({"input": []}, "no input"),
            ({"input": [[15339, 1917]]}, "check_embedding_ctx_length=False"),
            ({"input": "w1", "dimensions": 9999}, "Ask for fewer"),
            ({"input": "w1", "encoding_format": "int8"}, "float or base64"),
            ({"input": "w1", "extra_body": {"normalize": True}}, "would have no effect"),
            ({"input": "w1", "extra_body": {"input_type": ["query"]}}, "query or document"),
        ):
            with pytest.raises(openai.BadRequestError, match=message) as caught:
                create(model="any", **arguments)
            assert caught.value.type == "invalid_request_error"
        with pytest.raises(openai.NotFoundError, match=r"POST /v1/embeddings, POST /rerank.* GET /health"):
            client.chat.completions.create(model="any", messages=[])


def test_rerank_orders_the_scores_of_predict(models):
    scores = [result["score"] for result in bert_recipes.predict(models / "reranking", [("w1", t) for t in TEXTS])]
    order = np.argsort(scores)[::-1].tolist()
    with clients(predictor_of(models / "reranking")) as (plain, client):
        answer = plain.post("/rerank", json={"query": "w1", "texts": TEXTS}).json()
        assert answer == [{"index": n, "score": pytest.approx(scores[n], abs=1e-5)} for n in order]
        body = {"model": "any", "query": "w1", "documents": TEXTS, "top_n": 1, "return_documents": True}
        (best,) = plain.post("/v1/rerank", json=body).json()["results"]
        share = pytest.approx(1 / (1 + np.exp(-max(scores))), abs=1e-5)
        assert best == {"index": order[0], "relevance_score": share, "document": {"text": TEXTS[order[0]]}}
        assert plain.post("/rerank", json={"query": "w1", "texts": []}).json() == []
        assert plain.post("/rerank", json={"query": "w1", "texts": ["w2 " * 99], "truncate": False}).status_code == 413
        assert plain.post("/rerank", json={"texts": TEXTS}).status_code == 400
        with pytest.raises(openai.BadRequestError, match="--task embed"):
            client.embeddings.create(model="any", input="w1")


def samples(plain, **headers):
    families = text_string_to_metric_families(plain.get("/metrics", headers=headers).text)
    return {(own.name, *sorted(own.labels.values())): own.value for family in families for own in family.samples}


def test_a_key_guards_all_but_the_health_checks(models, monkeypatch, capsys):
    with clients(predictor_of(models / "embedding"), key="open-sesame") as (plain, client):
        assert len(client.embeddings.create(model="any", input=TEXTS).data) == 3
        with pytest.raises(openai.AuthenticationError, match="missing or wrong"):
            client.with_options(api_key="open").embeddings.create(model="any", input="w1")
        statuses = [plain.get(path).status_code for path in ("/health", "/ping", "/metrics", "/v1/models")]
        assert [*statuses, plain.post("/invocations", json={"inputs": "w1"}).status_code] == [200, 200, 401, 401, 401]
        found = samples(plain, authorization="Bearer open-sesame")
    assert [found["bert_recipes_requests_total", "/v1/embeddings", status] for status in ("200", "401")] == [1, 1]
    assert found["bert_recipes_texts_total",] == 3
    monkeypatch.setenv("BERT_RECIPES_API_KEY", "")
    assert "is empty" in refusal(capsys, command, "serve", models / "embedding")


@pytest.mark.parametrize("has_mistake", [False, True])
def test_waiting_requests_share_a_batch_and_each_gets_its_own_answer(models, has_mistake):
    predictor, rows, busy, done = predictor_of(models / "embedding"), [], threading.Event(), threading.Event()

    def hold(_, __, inputs):
        rows.append(len(inputs["input_ids"]))
        busy.set()
        done.wait(60)

    inputs = [*TEXTS, "w9 " * 40, *[{"text": "w1", "text_pair": "w2"}] * has_mistake]
    predictor.runtime.trained.model.base_model.register_forward_pre_hook(hold, with_kwargs=True)
    with clients(predictor) as (plain, _), ThreadPoolExecutor(8) as pool:
        pool.submit(plain.post, "/invocations", json={"inputs": "w1"})
        assert busy.wait(60)
        answers = [pool.submit(plain.post, "/invocations", json={"inputs": text}) for text in inputs]
        while samples(plain)["bert_recipes_waiting_requests",] <= len(inputs):
            time.sleep(0.01)
        plain.get("/health")
        done.set()
        answers = [answer.result() for answer in answers]
    assert rows == ([1] * 5 if has_mistake else [1, 4])
    assert [answer.status_code for answer in answers] == [200] * 4 + [400] * has_mistake
    assert [answer.headers["X-Inputs-Cut"] for answer in answers[:4]] == [*"0001"]
    wanted = bert_recipes.predict(models / "embedding", inputs[:4])
    np.testing.assert_allclose([answer.json() for answer in answers[:4]], wanted, atol=1e-5)


def test_the_manual_goes_from_documents_to_an_answered_query(trained, capsys):
    rng = random.Random(0)
    paragraphs = [" ".join(rng.sample(WORDS[:90], 9)) for _ in range(40)]
    write_lines(Path("my-documents/a.txt"), ["\n\n".join(paragraphs)])
    write_rows("my-queries.jsonl", [{"query": text[:11], "positive": text} for text in paragraphs[:9]])
    page = (ROOT / "docs/search.md").read_text("utf-8").replace("When does the ferry leave?", paragraphs[7])
    page = re.sub("load_path=[A-Z]+", f"load_path={trained}/pretrained", page)
    names, ports = {}, {}
    with contextlib.ExitStack() as servers:
        for language, code in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
            if language == "python":
                exec(re.sub(r"808\d", lambda port: ports[port[0]], code), names)
            for _, *words in map(shlex.split, code.splitlines() if language == "bash" else ()):
                if words[0] != "serve":
                    command(*words, *([*FAST, "max_duration=2ba"] if words[0] == "train" else []))
                    continue
                server = servers.enter_context(started(BIN / "bert-recipes", *words[:-1], 0))
                line = next(line for line in server.stdout if line.startswith("Serving"))
                assert "for up to 2048 inputs" in line
                ports[words[-1]] = str(httpx.URL(line.split()[3].rstrip(",")).port)
    assert names["found"][0] == paragraphs[7]
    assert sorted(entry["index"] for entry in names["ranked"]) == [*range(30)]
    assert "difference from bm25" in capsys.readouterr().out
