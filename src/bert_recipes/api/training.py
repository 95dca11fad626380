"""The commands for single runs: `train`, `cooldown` and `plan`."""

import os
from typing import TYPE_CHECKING, Any, Literal

from bert_recipes.api.options import as_overrides, chosen_gpu
from bert_recipes.api.outcomes import Run
from bert_recipes.api.signatures import Count, PathLike, Positive, command
from bert_recipes.console import held_notices, notice
from bert_recipes.errors import UserError

if TYPE_CHECKING:
    from bert_recipes.supervision.launcher import Node

# The keys that `cooldown` sets itself, each with what to do instead.
_SET_BY_COOLDOWN = {
    **dict.fromkeys(("max_duration", "cooldown", "stop_at"), "Give the cooldown's length with --steps."),
    **dict.fromkeys(("load_path", "load_mode"), "Name the run or its checkpoint first."),
    "save_folder": "Give the cooldown's folder with --out.",
    **dict.fromkeys(("scheduler", "optimizer.lr"), "The rate falls in a line from where the run is."),
}


@command
def train(
    recipe: PathLike,
    /,
    *overrides: str,
    nproc: int | Literal["auto"] | None = None,
    world_size: int | None = None,
    node_rank: int | None = None,
    master_addr: str | None = None,
    master_port: int | None = None,
    **keys: Any,
) -> Run:
    """Starts or resumes a run, of pre-training or of fine-tuning.

    Args:
        recipe: A YAML file, or the name of a shipped recipe.
        overrides: Recipe keys, such as optimizer.lr=1e-4.
        nproc: The ranks to start on this machine. With auto, there is one for each GPU, or one.
        world_size: On several machines: the ranks on all of them.
        node_rank: On several machines: this one's number, from 0.
        master_addr: On several machines: the address of number 0.
        master_port: On several machines: a free port there.
        keys: Recipe keys. A section is a dict, as in `optimizer=dict(lr=1e-3)`. A class stands for its `_target_`.

    Note:
        Without `nproc` and the options for several machines, it trains in this process, on one device.
    """
    from bert_recipes.api import ranks
    from bert_recipes.config.checks import check_recipe_paths
    from bert_recipes.config.load import load_recipe
    from bert_recipes.config.merging import as_changes

    name = os.fspath(recipe)
    if all(option is None for option in (nproc, world_size, node_rank, master_addr, master_port)):
        return ranks.train_in_process(name, [*overrides, *as_changes(keys)])
    if isinstance(nproc, int) and nproc < 1:
        raise UserError("--nproc must be at least 1.")
    words = [*overrides, *as_overrides(keys)]
    with held_notices():  # The ranks print the notices.
        loaded = load_recipe(name, words)
    if not isinstance(nproc, int):
        if world_size is None:  # Counting the GPUs imports torch. Several nodes must meet before one of them refuses.
            check_recipe_paths(loaded)
        nproc = ranks.count_gpus(loaded) or 1
    return ranks.launch(loaded, [name, *words], _node(nproc, world_size, node_rank, master_addr, master_port))


def _node(ranks: int, world_size: int | None, node_rank: int | None, address: str | None, port: int | None) -> "Node":
    """Checks the options for several machines, and returns this machine's place among them."""
    from bert_recipes.supervision.launcher import Node

    nodes, rest = divmod(ranks if world_size is None else world_size, ranks)
    if rest or nodes < 1:
        raise UserError(f"--world_size is {world_size}, but must be a multiple of this machine's {ranks} ranks.")
    needed = {"--node_rank": node_rank, "--master_addr": address, "--master_port": port}
    if nodes > 1 and (missing := [flag for flag, value in needed.items() if value is None]):
        raise UserError(f"A run on {nodes} machines needs {' and '.join(missing)}.")
    if not 0 <= (node_rank or 0) < nodes:
        raise UserError(f"--node_rank is {node_rank}, but --world_size makes {nodes} machine(s), counted from 0.")
    return Node(ranks, nodes * ranks, node_rank or 0, address or Node.master_addr, port)


@command
def cooldown(
    run: PathLike,
    /,
    *overrides: str,
    steps: Count | None = None,
    out: PathLike | None = None,
    nproc: int | Literal["auto"] | None = None,
    **keys: Any,
) -> Run:
    """Gives a usable model now: it ends a copy of a live or stopped run, in a few steps at a falling rate.

    Args:
        run: A pre-training run's folder, or one of its checkpoints. The run is left as it is.
        overrides: Recipe keys that differ from the run's, such as data_local=my-corpus.
        steps: The default is a fifth of the run's steps so far, or more if most of those were causal.
        out: The folder of the cooldown. The default is RUN/cooldown-STEP.
        nproc: The ranks to start on this machine. With auto, there is one for each GPU, or one.
        keys: Recipe keys, as for `train`.
    """
    words = [*overrides, *as_overrides(keys)]
    typed = [word.partition("=")[0] for word in words]
    for key in typed:
        if advice := _SET_BY_COOLDOWN.get(key) or _SET_BY_COOLDOWN.get(key.partition(".")[0]):
            raise UserError(f"A cooldown sets {key} itself. {advice}")

    from bert_recipes.runlog import RECIPE
    from bert_recipes.stores.location import local_copy
    from bert_recipes.training.cooldown import branch_keys, cooldown_folder

    with (
        cooldown_folder(os.fspath(run), os.fspath(out) if out else None) as folder,
        local_copy(f"{folder.location}/{RECIPE}") as recipe,
    ):
        if recipe is None:
            raise UserError(f"{folder.location} has lost its {RECIPE}. Restore that, or pass another --out.")
        own = branch_keys(folder, recipe, typed) | ({"cooldown": steps} if steps else {})
        return train(recipe, *as_overrides(own), *words, nproc=nproc)


@command
def plan(
    recipe: PathLike | None = None,
    /,
    *overrides: str,
    gpu: str | None = None,
    gpu_memory: Positive | None = None,
    gpu_tflops: Positive | None = None,
    gpus: Count | None = None,
    price: Positive | None = None,
    hours: Positive | None = None,
    budget: Positive | None = None,
    **keys: Any,
) -> dict[str, Any]:
    """Checks a recipe, and estimates its memory, disk, time and cost.

    Args:
        recipe: A YAML file, or the name of a shipped recipe.
        overrides: Recipe keys, such as data_local=my-corpus.
        gpu: The GPU to plan for, such as h100, a100-80gb or t4. The default is what this machine has.
        gpu_memory: For a GPU that is not in the table: its memory in GiB.
        gpu_tflops: For a GPU that is not in the table: its dense bf16 peak.
        gpus: How many there are, on all machines. The default is 1.
        price: The price of one GPU for an hour.
        hours: Recommend a recipe for this much time, and for data_local=CORPUS.
        budget: Recommend a recipe for this much money, at --price.
        keys: Recipe keys, as for `train`.

    Returns:
        The plan, as `--json` prints it.
    """
    from bert_recipes.config.checks import check_batches_divide, check_recipe_paths
    from bert_recipes.config.load import load_recipe

    name, words = recipe and os.fspath(recipe), [*overrides, *as_overrides(keys)]
    if hours and budget:
        raise UserError("--hours and --budget say the same thing in two ways. Keep one of them.")
    if budget and not price:
        raise UserError("--budget needs --price, which is that of one GPU for an hour.")
    if recommends := bool(hours or budget):
        if name and "=" in name:
            words.insert(0, name)
        elif name:
            notice(f"The recommendation is one of the encoder recipes, so {name} is not used.")
        stated = [word.partition("=")[0] for word in words]
        if decided := [key for key in stated if key.startswith(("max_duration", "model.model_config", "load_path"))]:
            raise UserError(f"{decided[0]} is for the recommendation to decide. Leave it out, or plan a recipe.")
        name = "encoder-tiny"  # The smallest of the recipes that are chosen from.
    if not name:
        raise UserError("Name a recipe, or give --hours or --budget to have one recommended.")
    loaded = load_recipe(name, words)
    card = chosen_gpu(gpu, gpu_memory, gpu_tflops)
    check_batches_divide(loaded, gpus or 1)
    check_recipe_paths(loaded, needs_corpus=recommends)

    from bert_recipes.planning.advice import recommend
    from bert_recipes.planning.estimate import estimate
    from bert_recipes.planning.speed import own_gpus

    ranks = gpus or 1
    if card is None and loaded.device != "cpu" and (installed := own_gpus()):
        card, ranks = installed[0], gpus or installed[1]
    if gpus and card is None:
        raise UserError("--gpus needs a --gpu, since this run would be on a CPU.")
    if budget and price:
        hours = budget / price / ranks
    return recommend(words, hours, card, ranks, price) if hours else estimate(loaded, card, ranks, price)
