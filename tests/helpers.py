"""What the tests share. Commands run in this process where they can, since importing the stack takes seconds."""

import contextlib
import csv
import json
import os
import random
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from streaming import LocalDataset
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from bert_recipes.cli.main import main, run_rank
from bert_recipes.encoders.huggingface import HuggingFaceEncoder
from bert_recipes.encoders.interface import HEADS
from bert_recipes.encoders.mosaic import MosaicEncoder
from bert_recipes.encoders.versions import IS_VERSION_5
from bert_recipes.model import MosaicBertForMaskedLM
from bert_recipes.tasks.mlm import MaskedLMObjective

locked_only = pytest.mark.skipif(IS_VERSION_5, reason="transformers 5 lacks it, and test_stacks.py tests the refusal")
ROOT = Path(__file__).resolve().parents[1]
BIN = Path(sys.executable).parent
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
PAD, UNK, CLS, SEP, MASK = range(5)
WORDS = [f"w{number}" for number in range(92)] + ["[", "]", "mask"]  # 100 tokens with the special ones.
NO_DROPOUT = ["model.model_config.hidden_dropout_prob=0", "model.model_config.attention_probs_dropout_prob=0"]
# These shrink any encoder recipe to the size and the length of `test/main`.
SMALL_ENCODER = [
    *(f"model.model_config.{size}" for size in ("num_hidden_layers=2", "hidden_size=32", "num_attention_heads=2")),
    *("model.model_config.intermediate_size=64", "max_duration=10ba", "global_train_batch_size=8", "run_name=test"),
]
# With these, an encoder recipe has every option that ModernBERT lacks.
ALIBI_AND_MIXING = [
    f"model.model_config.{option}"
    for option in ("alibi_slopes=[0.5,0.02]", "input_mixing=true", "neighbour_mixing=true", "type_vocab_size=2")
]


def make_tokenizer(folder, words=WORDS, lowercase=True):
    vocab = {token: number for number, token in enumerate([*SPECIAL, *words])}
    backend = Tokenizer(models.WordPiece(vocab, unk_token="[UNK]"))
    backend.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    roles = dict(zip(["pad_token", "unk_token", "cls_token", "sep_token", "mask_token"], SPECIAL, strict=True))
    inputs = ["input_ids", "token_type_ids", "attention_mask"]
    PreTrainedTokenizerFast(tokenizer_object=backend, model_input_names=inputs, **roles).save_pretrained(folder)
    return folder


def make_documents(count, longest=60, seed=0):
    """Runs of consecutive words, which a tiny model can learn."""
    rng = random.Random(seed)
    starts = [(rng.randrange(92), rng.randint(2, longest)) for _ in range(count)]
    return [" ".join(WORDS[(start + i) % 92] for i in range(length)) for start, length in starts]


def ids_of(text):
    return [len(SPECIAL) + WORDS.index(word) for word in text.split()]


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", "utf-8")
    return path


def convert(dataset, out, *flags):
    datasets = dataset if isinstance(dataset, list) else [dataset]
    command("convert", "--dataset", *datasets, "--out_root", out, *flags)
    return json.loads((Path(out) / "manifest.json").read_text())


def stored(folder, column):
    samples = LocalDataset(str(folder))
    return [samples[index][column] for index in range(len(samples))]


def train(*overrides, recipe="test/main", microbatch=4096):
    """A whole batch at a time is what `auto` would settle on, and finding that is half of a tiny run."""
    run_rank([str(argument) for argument in (recipe, f"device_train_microbatch_size={microbatch}", *overrides)])


def masked_lm(model):
    kind = MosaicEncoder if isinstance(model, MosaicBertForMaskedLM) else HuggingFaceEncoder
    return MaskedLMObjective(kind(model, HEADS["fill-mask"]))


def refusal(capsys, command, *arguments, **keywords):
    """The one message of a command that must refuse."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as stop:
        command(*arguments, **keywords)
    assert stop.value.code == 2
    errors = [line for line in capsys.readouterr().err.splitlines() if line.startswith("error: ")]
    assert len(errors) == 1
    return errors[0]


def metrics(folder, key="loss"):
    lines = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if key in line]


def state(folder, name="latest-rank0.pt"):
    return torch.load(Path(folder) / name, weights_only=False)["state"]


def moments(folder, kind="exp_avg"):
    (optimizer,) = state(folder)["optimizers"].values()
    return {name: values.get(kind, values.get("momentum")) for name, values in optimizer["state"].items()}


def assert_same_weights(one, other):
    torch.testing.assert_close(state(one)["model"], state(other)["model"], rtol=0, atol=0)


def untimed(line):
    return {key: value for key, value in line.items() if not re.search("second|mfu|late_|restart", key)}


def assert_same_run(one, other, evaluations=slice(None)):
    """The same weights and moments bit for bit, and each step and evaluation logged once, with the same figures."""
    assert_same_weights(one, other)
    torch.testing.assert_close(moments(one), moments(other), rtol=0, atol=0)
    for key, which in (("loss", slice(None)), ("eval_loss", evaluations)):
        ours, theirs = ([untimed(line) for line in metrics(folder, key)[which]] for folder in (one, other))
        assert ours == theirs


def saved_steps(folder):
    return sorted(int(path.name.split("-")[1][2:]) for path in Path(folder).glob("ep*-rank0.pt"))


def snapshot(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file()}


def environment(changes):
    """A `PATH` or a `PYTHONPATH` among the changes goes before this environment's own."""
    path = os.pathsep.join(filter(None, (changes.get("PATH"), str(BIN), os.environ["PATH"])))
    modules = os.pathsep.join(filter(None, (changes.get("PYTHONPATH"), os.environ.get("PYTHONPATH"))))
    return {**os.environ, **changes, "PATH": path, **({"PYTHONPATH": modules} if modules else {})}


@contextlib.contextmanager
def started(*command, env=None, **options):
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "env": environment(env or {})}
    with subprocess.Popen([*map(str, command)], start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_for(process, text):
    assert any(text in line for line in process.stdout)


def shell(*command, status=0, timeout=280, **options):
    env = environment(options.pop("env", {}))
    done = subprocess.run(
        [str(c) for c in command], capture_output=True, text=True, timeout=timeout, env=env, **options
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


@contextlib.contextmanager
def read_only(folder):
    """Gives the words to put before a command, so that not even root can write there."""
    if os.getuid() == 0 and not Path("/usr/bin/setpriv").exists():
        pytest.skip("root can write anywhere")
    shell("chmod", "-R", "a-w", folder)
    try:
        yield ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-dac_override"] if os.getuid() == 0 else []
    finally:
        shell("chmod", "-R", "u+w", folder)


@contextlib.contextmanager
def full_disk(largest):
    """Within this, a write beyond that many bytes of a file fails."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (largest, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def tree(folder):
    """Each file of a corpus with its bytes."""
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def command(*arguments):
    main([str(argument) for argument in arguments])


def labelled_rows(count, seed=0):
    """A text is `low` if its words are from the first ten, and else `high`."""
    rng = random.Random(seed)
    labels = [("low", "high")[number % 2] for number in range(count)]
    words = {"low": WORDS[:10], "high": WORDS[10:20]}
    return [(" ".join(rng.choices(words[label], k=rng.randint(2, 12))), label) for label in labels]


def write_csv(path, rows, header=("text", "label"), **dialect):
    with Path(path).open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, **dialect).writerows([header, *rows] if header else rows)
    return path


def tagged_sentences(count, seed=0):
    """`w1 w2` is a person, and `w3` a place."""
    rng = random.Random(seed)
    parts = [[("w1", "B-PER"), ("w2", "I-PER")], [("w3", "B-LOC")], [("w4", "O")], [("[w5]", "O")], [("w6", "O")]]
    return [[word for part in rng.choices(parts, k=rng.randint(1, 8)) for word in part] for _ in range(count)]


def write_conll(path, sentences):
    return write_lines(Path(path), [line for words in sentences for line in (*map("\t".join, words), "")])


# In fp32, as `predict` is, so that their figures can be compared.
FAST = ["device=cpu", "precision=fp32", "optimizer.lr=5e-3", "global_train_batch_size=8", "log_to_console=false"]


def finetune(source, *overrides, recipe="classification"):
    """By default, so little data would get 20 epochs."""
    epochs = 2 if recipe == "question-answering" else 3
    train(f"load_path={source}", *FAST, f"max_duration={epochs}ep", *overrides, recipe=recipe)


def results(folder="runs/classification"):
    return json.loads((Path(folder) / "results.json").read_text("utf-8"))


def predictions(capsys, *arguments):
    capsys.readouterr()
    command("predict", *arguments, "--json")
    return [json.loads(line)["prediction"] for line in capsys.readouterr().out.splitlines()]
