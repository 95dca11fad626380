import runpy
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import pytest
from helpers import ROOT

from bert_recipes.config.files import shipped_recipes
from bert_recipes.config.load import load_recipe, to_yaml
from bert_recipes.config.original import TRANSLATED_KEYS
from bert_recipes.config.schema import LabelledRecipe, PretrainingRecipe
from bert_recipes.config.validation import parse
from bert_recipes.errors import UserError
from bert_recipes.options import Duration, all_keys, flatten, to_plain

MINIMAL = "max_duration: 5ba\nglobal_train_batch_size: 4\ndata_local: here\n"


def write(text, name="recipe.yaml", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


@pytest.mark.parametrize("name", [name for name in shipped_recipes() if "glue" not in name])
def test_a_shipped_recipe_loads_quietly_saves_and_survives_being_written_out(name, capsys):
    goes_on = any(part in name for part in ("512", "long", "finetuning", "transfer", "continued"))
    needed = ["load_path=ckpt"] * goes_on + ["train_file=a"] * ("finetuning" in name)
    recipe = load_recipe(name, needed)
    assert capsys.readouterr().err == ""
    assert recipe.autoresume
    assert recipe.run_name in recipe.save_folder
    assert load_recipe(write(to_yaml(recipe))) == recipe


def test_the_base_recipe_is_the_published_one():
    recipe = load_recipe("yamls/main/mosaic-bert-base.yaml")
    assert (str(recipe.max_duration), recipe.global_train_batch_size, recipe.seed) == ("286720000sp", 4096, 17)
    optimizer = recipe.optimizer
    assert (optimizer.lr, optimizer.betas, optimizer.eps, optimizer.weight_decay) == (5e-4, (0.9, 0.98), 1e-6, 1e-5)
    assert (str(recipe.scheduler.t_warmup), recipe.scheduler.alpha_f) == ("0.06dur", 0.02)
    rates = [loader.dataset.mlm_probability for loader in (recipe.train_loader, recipe.eval_loader)]
    assert rates == [0.3, 0.15]


def test_the_reference_is_current_and_has_every_key():
    script = runpy.run_path(str(ROOT / "scripts/key_reference.py"))
    page = script["PAGE"].read_text("utf-8")
    assert page == script["page"](), "Run `python scripts/key_reference.py`."
    keys = (key.rpartition(".")[2] for kind in (PretrainingRecipe, LabelledRecipe) for key in all_keys(kind))
    assert [key for key in keys if f"{key}`" not in page] == []


def test_the_originals_keys_are_translated_and_gone():
    overrides = ["model.pretrained_checkpoint=a", "train_loader.name=text", "eval_loader.dataset.tokenizer_name=b"]
    recipe = load_recipe("test/main", [*overrides, "load_weights_only=true"])
    assert recipe == load_recipe("test/main", ["load_path=a", "load_mode=weights", "tokenizer_name=b"])
    assert not TRANSLATED_KEYS & flatten(to_plain(recipe)).keys()


def test_a_tasks_own_keys_may_have_any_type():
    @dataclass
    class Keys(PretrainingRecipe):
        weights: tuple[float, ...] = (1.0,)
        extras: dict = field(default_factory=dict)
        hook: Callable[[int], int] | None = None

    values = {"max_duration": "5ba", "global_train_batch_size": 4}
    assert parse(Keys, values).weights == (1.0,)
    recipe = parse(Keys, {**values, "weights": [1, "2e-1"], "extras": {"a": 1}})
    assert (recipe.weights, recipe.extras) == ((1.0, 0.2), {"a": 1})
    with pytest.raises(UserError, match=r"weights\[0\] is 'high', but must be a number"):
        parse(Keys, {**values, "weights": ["high"]})


def test_a_number_does_not_pass_as_the_text_beside_a_switch():
    with pytest.raises(UserError, match="mode is 0, but must be true or false or text"):
        parse(bool | str, 0, "mode")


def test_a_blank_task_is_the_default_one():
    assert load_recipe(write(MINIMAL + "task:\n")).task == "mlm"


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("max_seq_length=512", "Did you mean 'max_seq_len'"),
        (
            "optimizer.learning_rate=1",
            "Valid keys: betas, decay_biases_and_norms, embedding_lr_scale, eps, layer_lr_decay, lr, ",
        ),
        ("lr=1e-4", "Did you mean 'optimizer.lr'"),
        ("model.hidden_size=8", "Did you mean 'model.model_config.hidden_size'"),
        ("model.model_config.hiden_size=8", "Did you mean 'hidden_size'"),
        ("train_loader.dataset.streams.a.proportoin=1", "Did you mean 'proportion'"),
        ("callbacks.speed_monitr={}", "Did you mean 'speed_monitor'"),
        ("model.name=mosaicbert", "Did you mean 'mosaic_bert'"),
        ("optimizer.lr=fast", "optimizer.lr is 'fast', but must be a number"),
        ("optimizer.lr=-1", "must be above 0"),
        ("optimizer.lr=.nan", "must be a number"),
        ("optimizer.betas=[0.9]", "a list of 2"),
        ("optimizer.betas=[0.9,1.5]", r"betas\[1\] is 1.5"),
        ("optimizer=3", "a section of keys"),
        ("mlm_probability=30", "above 0 and below 1"),
        ("global_train_batch_size=2.5", "a whole number"),
        ("global_train_batch_size=true", "a whole number"),
        ("device_train_microbatch_size=0", "at least 1 or auto"),
        ("train_loader.dataset.cache_limit=-5", "at least 1"),
        ("max_duration=10steps", "such as 500ba"),
        ("stop_at=2h", "not in time"),
        ("max_duration=0ba", "above 0"),
        ("max_duration=null", "^max_duration is not set.* pass max_duration=VALUE"),
        ("stop_at=1.5dur", "at most 1dur"),
        ("save_num_checkpoints_to_keep=0", "would delete each checkpoint"),
        ("--seed=3", "as in seed=VALUE"),
        ("seed", "KEY=VALUE"),
        ("run_name=[a", "not valid YAML"),
        ("run_name=${nope}", "run_name cannot be worked out"),
        ("save_folder=runs/{name}", "only {run_name} and {rank}"),
        ("data_local=null", "has no data"),
        ("load_mode=new_phase", "needs a checkpoint"),
        ("load_path=a load_mode=resume load_weights_only=true", "conflicts with load_mode=resume"),
        ("load_path=a model.pretrained_checkpoint=b", "Keep one"),
        ("tokenizer_name=a model.tokenizer_name=b", "one tokenizer"),
        ("model.use_pretrained=true", "needs model.name=hf_bert"),
        ("model.name=hf_bert model.attention_backend=flash", "unavailable for hf_bert"),
        ("train_loader.dataset.streams.a.proportion=1 train_loader.dataset.streams.b.repeat=2", "to all or to none"),
        ("train_loader.dataset.streams.a.proportion=0", "every weight is 0"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("test/main", override.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "seed: 1\nseed: 2\n", "duplicate key"),
        (MINIMAL + "model:\n\tname: hf_bert\n", "line 5"),
        (MINIMAL + "sead: 1\n", "Did you mean 'seed'"),
        ("", "not a recipe"),
        ("- a\n", "not a recipe"),
        ("extends: recipe.yaml\n", "extends itself"),
        ("extends: mosaic-bert-bas\n", "Did you mean 'mosaic-bert-base'"),
        (MINIMAL + "# é\n", "line 4, is not UTF-8"),
    ],
)
def test_a_bad_file_is_named(text, message):
    with pytest.raises(UserError, match=message):
        load_recipe(write(text, encoding="cp1252"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_load(encoding):
    assert load_recipe(write(MINIMAL.replace("\n", "\r\n"), encoding=encoding)) == load_recipe(write(MINIMAL))


def test_a_recipe_extends_another_and_may_define_its_own_variables():
    recipe = load_recipe(write("extends: mosaic-bert-large\npeak: 1e-3\noptimizer:\n  lr: ${peak}\n"), ["peak=2e-3"])
    assert (recipe.optimizer.lr, recipe.model.model_config.hidden_size, recipe.seed) == (2e-3, 1024, 17)


def test_numbers_may_be_quoted_or_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("PEAK", "2e-3")
    recipe = load_recipe(write(MINIMAL + "seed: '5'\noptimizer:\n  lr: ${oc.env:PEAK}\n"))
    assert (recipe.seed, recipe.optimizer.lr) == (5, 2e-3)


def test_an_override_that_would_not_arrive_is_refused():
    path = write(MINIMAL + "train_loader: {dataset: {max_seq_len: 128}}\n")
    with pytest.raises(UserError, match="would not reach training"):
        load_recipe(path, ["max_seq_len=512"])


def test_components_are_switched_on_and_off_by_overrides():
    on = ["loggers.tensorboard=true", "callbacks.lr_monitor={}", "loggers.wandb.project=p"]
    recipe = load_recipe("test/main", [*on, "loggers.wandb=null"])
    assert (bool(recipe.loggers.tensorboard), bool(recipe.callbacks.lr_monitor)) == (True, True)
    assert recipe.loggers.wandb is None


def test_a_component_named_with_no_options_is_on():
    assert load_recipe(write(MINIMAL + "loggers:\n  tensorboard:\n")).loggers.tensorboard is not None


def test_each_outdated_key_gets_one_notice(capsys):
    recipe = load_recipe(str(Path(__file__).with_name("original.yaml")))
    lines = capsys.readouterr().err.splitlines()
    outdated = "fused_layernorm health_checker alibi_starting_size .max_position_embedding keep_raw precision=bf16"
    for name in [*outdated.split(), "samples_per_epoch", "num_canonical_nodes", "eos_token_id"]:
        assert sum(name in line for line in lines) == 1, name
    assert (recipe.precision, recipe.train_loader.dataset.epoch_size) == ("amp_bf16", 16)


@pytest.mark.parametrize(
    ("text", "canonical"), [("1e3ba", "1000ba"), ("1_000sp", "1000sp"), ("1h30m", "5400sec"), (".5dur", "0.5dur")]
)
def test_durations(text, canonical):
    assert str(Duration.parse(text)) == canonical
