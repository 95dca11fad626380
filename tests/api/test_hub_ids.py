"""A path that leads nowhere is never sent to the hub, and an id is."""

from pathlib import Path

import pytest
from corpus.mock_hub import Hub, point_clients_at
from helpers import command, refusal, write_csv, write_lines

from bert_recipes.errors import UserError
from bert_recipes.paths import hub_id
from bert_recipes.tokenization.tokenizer import Tokenizer

_ROWS = "train_file=rows.csv eval_file=rows.csv device=cpu"
_MODEL = "{trained}/pretrained"
# Each is an input that may be a hub id. `plan` opens what training does.
_INPUTS = [
    "predict {name} w1",
    f"predict {_MODEL} w1 --tokenizer {{name}}",
    f"adapt {_MODEL} out --tokenizer {{name}}",
    "convert --dataset {name} --out_root out",
    "convert --dataset rows.csv --out_root out --tokenizer {name}",
    f"plan classification load_path={{name}} {_ROWS}",
    "plan test/main data_local={corpus} tokenizer_name={name}",
    "plan test/main data_local={corpus} load_path={name}",
    "plan test/main data_local={corpus} model.pretrained_model_name={name}",
    f"plan classification load_path={_MODEL} dataset={{name}}",
]
_LIKE_THOSE = [
    "evaluate {name} --text rows.csv",
    "evaluate random:{name} --text rows.csv",
    "export {name} out",
    "serve {name} --port 0",
    "adapt {name} out --layers 1",
    f"adapt {_MODEL} out --add_tokens 5 --dataset {{name}}",
    "tokenizer --dataset {name} --out out",
    "benchmark open --tokenizer {name}",
    "benchmark finetune --source {name} --train_file rows.csv --eval_file rows.csv",
    "suite suites/rows.yaml {name}",
    f"sweep classification load_path={{name}} {_ROWS} seed=1,2",
    f"plan distillation data_local={{corpus}} load_path={_MODEL} task.teacher={{name}}",
    "plan test/main model.name=hf_bert model.use_pretrained=true model.pretrained_model_name={name}",
]


@pytest.fixture
def hub(monkeypatch, tmp_path):
    server = Hub()
    point_clients_at(server, monkeypatch, tmp_path)
    write_lines(Path("clients/acme-mergers/notes.txt"), ["a text"])
    write_lines(Path("suites/rows.yaml"), ["tasks:", "  rows: {train_file: rows.csv, eval_file: rows.csv}"])
    write_csv("rows.csv", [("w1", "a"), ("w2", "b")])
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("words", _INPUTS + _LIKE_THOSE)
def test_no_input_sends_a_mistyped_path(words, hub, trained, corpus, capsys):
    for name in ("clients/acme-merger", "clinets/acme-mergers", "acme-merger", "./acme/merger"):
        said = refusal(capsys, command, *words.format(name=name, trained=trained, corpus=corpus).split())
        assert "does not exist" in said or "no such folder" in said
        assert ("Did you mean clients/acme-mergers?" in said) == name.startswith("cli")
        assert (f"write hub:{name}." in said) != name.startswith(".")
    assert hub.requests == []


@pytest.mark.parametrize("words", _INPUTS)
def test_the_prefix_reaches_an_owner_who_has_a_folders_name(words, hub, trained, corpus, capsys):
    refusal(capsys, command, *words.format(name="hub:clients/public", trained=trained, corpus=corpus).split())
    assert any("/clients/public" in path for _, path in hub.requests)


@pytest.mark.parametrize("name", ["rows.csv", "clients", "clients/acme-mergers/notes.txt", "hub:clients/acme-mergers"])
def test_what_exists_but_is_no_tokenizer_is_not_sent(name, hub):
    with pytest.raises(UserError):
        Tokenizer(name)
    assert hub.requests == []


def test_a_path_beside_a_suites_file_is_not_sent(hub, capsys):
    Path("suites/partners").mkdir()
    said = refusal(capsys, command, "suite", "suites/rows.yaml", "models.ours.load_path=partners/acme")
    assert "write hub:partners/acme" in said
    assert hub.requests == []


def test_what_is_an_id(monkeypatch):
    Path("project/clients/acme").mkdir(parents=True)
    Path("project/sub/models/bert-base-cased").mkdir(parents=True)
    monkeypatch.chdir("project/sub")
    Path("mounted").symlink_to("/no/such/disk")
    ids = ["google-bert/bert-base-cased", "Qwen/Qwen2.5-0.5B", "bert-base-multilingual-cased", "xlm-roberta-large"]
    ids += ["distilbert-base-uncased-finetuned-sst-2-english", "albert-xxlarge-v2", "t5-small", "c4", "imdb"]
    assert [*map(hub_id, ids)] == ids
    paths = ["my-model", "bert-acme", "runs/acme", "mounted/acme", "clients/acme", "acme/best.pt", "acme/a.JSONL.gz"]
    paths += ["a/b/c", "acme/", "~/acme", "kunder/blåbær", "s3://acme/model", "hub:../acme"]
    assert {*map(hub_id, paths)} == {None}
    assert (hub_id("hub:models/acme"), hub_id("hub:acme")) == ("models/acme", "acme")
