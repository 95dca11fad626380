"""The Python API, as a notebook uses it."""

import os
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from composer import Callback
from helpers import (
    ROOT,
    assert_same_weights,
    make_documents,
    metrics,
    predictions,
    results,
    saved_steps,
    shell,
    train,
    write_lines,
)
from transformers import PreTrainedModel

import bert_recipes
from bert_recipes import UserError

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


class Signals(Callback):
    def __init__(self, number: int, times: int = 1):
        self.numbers = [number] * times

    def before_forward(self, state, logger):
        for number in self.numbers if state.timestamp.batch == 2 else ():
            os.kill(os.getpid(), number)


@pytest.fixture
def tiny(corpus):
    fixed = {"data_local": corpus, "device": "cpu", "device_train_microbatch_size": 4096}
    return lambda **overrides: bert_recipes.train("test/main", **{**fixed, **overrides})


def test_importing_the_package_imports_no_library():
    code = "import sys, bert_recipes; print(*{'torch', 'numpy', 'transformers', 'omegaconf'} & {*sys.modules})"
    assert shell(sys.executable, "-c", code).stdout.strip() == ""


def test_the_example_in_the_manual_runs(trained, tokenizer_dir):
    write_lines(Path("my-text/a.txt"), make_documents(200))
    for name, source in (("my-tokenizer", tokenizer_dir), ("train.csv", None), ("dev.csv", None)):
        Path(name).symlink_to(source or trained / name)
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)[1]
    names = {}
    exec(code.replace("encoder-tiny", "test/main").replace("encoder-class", "class").replace("400ba", "3ba"), names)
    run, tuned = names["run"], names["tuned"]
    assert (run.folder, run.checkpoint) == (Path("runs/test"), Path("runs/test/ep0-ba3-rank0.pt"))
    assert run.metrics["loss"] == metrics(run.folder, "eval_loss")[-1]["eval_loss"]
    assert run.metrics["train_loss"] == metrics(run.folder)[-1]["loss"]
    assert tuned.checkpoint == Path("runs/classification/best-rank0.pt")
    assert (tuned.metrics["step"], tuned.metrics["accuracy"]) == (results()["step"], results()["accuracy"])
    assert Path("my-model/model.safetensors").is_file()


def test_it_trains_as_the_command_does_and_a_finished_run_gives_its_results_again(tiny, data):
    overrides = {"optimizer": {"_target_": torch.optim.RAdam, "betas": (0.8, 0.9)}, "optimizer.lr": np.float64(0.01)}
    run = tiny(**overrides)
    train(
        *data,
        "optimizer._target_=torch.optim.RAdam",
        "optimizer.betas=[0.8,0.9]",
        "optimizer.lr=0.01",
        "save_folder=cli",
    )
    assert_same_weights(run.folder, "cli")
    assert tiny(**overrides) == run
    unsaved = tiny(**overrides, save_folder=None)
    assert (unsaved.folder, unsaved.checkpoint, unsaved.metrics) == (None, None, run.metrics)


@pytest.mark.parametrize(("times", "saved"), [(1, 3), (2, 2)])
def test_ctrl_c_saves_and_the_same_process_can_go_on(tiny, times, saved):
    before = [signal.getsignal(number) for number in SIGNALS]
    with pytest.raises(KeyboardInterrupt):
        tiny(callbacks={"mine": {"_target_": Signals, "number": int(signal.SIGINT), "times": times}})
    assert saved_steps("runs/test") == [saved]
    assert [signal.getsignal(number) for number in SIGNALS] == before
    assert_same_weights(tiny().folder, tiny(save_folder="whole").folder)


def test_in_a_new_process_sigterm_saves_and_then_ends_it_as_before(corpus):
    Path("script.py").write_text(f"""
import os, signal, bert_recipes
run = dict(data_local={str(corpus)!r}, device="cpu", device_train_microbatch_size=8)
bert_recipes.train("test/main", **run, stop_at="1ba")
assert signal.getsignal(signal.SIGINT) is signal.default_int_handler

import composer
class Mine(composer.Callback):
    def before_forward(self, state, logger):
        os.kill(os.getpid(), signal.SIGTERM)
bert_recipes.train("test/main", **run, callbacks={{"mine": Mine}})
""")
    shell(sys.executable, "script.py", status=-signal.SIGTERM)
    assert saved_steps("runs/test") == [1, 2]


def test_it_trains_in_another_thread(tiny):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(tiny, max_duration="2ba").result().metrics["step"] == 2


def test_a_loaded_model_predicts_as_the_command_does(trained, capsys):
    for run, text in (("pretrained", "w1 [MASK]"), ("classifier", "w1 w2"), ("tagger", "w1 w2 w3")):
        model = bert_recipes.load_model(trained / run)
        assert isinstance(model, PreTrainedModel)
        expected = predictions(capsys, trained / run, text)
        assert bert_recipes.predict(trained / run, [text]) == expected
        assert bert_recipes.predict(model.train(), text) == expected[0]
        assert model.training
    inputs = bert_recipes.load_tokenizer(trained / "tagger")(text, return_tensors="pt")
    mean = model.eval().base_model(**inputs).last_hidden_state[0].mean(0)
    assert bert_recipes.predict(model, text, task="embed") == pytest.approx(mean.tolist(), abs=1e-6)
    assert bert_recipes.predict(model, []) == []


def test_mistakes_raise_user_errors(tiny, trained, monkeypatch):
    class Local(Callback):
        pass

    model = trained / "classifier"
    mistakes = {
        "Did you mean 'max_duration'": lambda: tiny(max_durration="1ba"),
        "pass its class and options": lambda: tiny(callbacks={"mine": Signals(0)}),
        "top level of a module": lambda: tiny(callbacks={"mine": Local}),
        "nowhere": lambda: bert_recipes.load_model("./nowhere"),
        "Give its path": lambda: bert_recipes.predict(torch.nn.Linear(1, 1), "w1"),
        "for a pair": lambda: bert_recipes.predict(model, ("w1", "w2")),
        "Input 2 is nan": lambda: bert_recipes.predict(model, ["w1", float("nan")]),
        "top_k is 0": lambda: bert_recipes.predict(model, "w1", top_k=0),
        "no head for": lambda: bert_recipes.predict(model, "w1", task="tag"),
        "no local folder": lambda: bert_recipes.export(model, "s3://bucket/model"),
        "Did you mean 'tokenizer'": lambda: bert_recipes.convert("text", "out", tokeniser="x"),
        "must be a whole number": lambda: bert_recipes.convert("text", "out", max_seq_len="long"),
    }
    for message, call in mistakes.items():
        with pytest.raises(UserError, match=message):
            call()
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(UserError, match="one process"):
        tiny()
