"""What the encoder's options cost: `python scripts/encoder_speed.py encoder-tiny encoder-base`.

Times a masked-LM step of each recipe's model against a MosaicBERT of the same size, in turns and on the same batches.
It uses a GPU if there is one.
"""

import argparse
import statistics

import torch

from bert_recipes.benchmarks import HEAD_SIZE, Case, step
from bert_recipes.config.load import load_recipe
from bert_recipes.model import MosaicBertConfig
from bert_recipes.options import to_plain
from bert_recipes.training.hardware.cards import DTYPES, automatic_precision, usable_device

VOCABULARY = 8192  # A larger one would hide the blocks' cost behind the head's.
SHARED = ("num_hidden_layers", "hidden_size", "intermediate_size", "hidden_dropout_prob")
GPU_ROWS = 512


def speed_ratios(recipe: str, rounds: int, device: torch.device) -> list[float]:
    on_gpu = device.type == "cuda"
    dtype = DTYPES[automatic_precision(device)[0]] if on_gpu else torch.float32
    stated = to_plain(load_recipe(recipe, []).model.model_config)
    encoder = {name: value for name, value in stated.items() if value is not None}
    width = encoder["hidden_size"]
    mosaic = {**{name: encoder[name] for name in SHARED}, "num_attention_heads": width // HEAD_SIZE}
    configs = (MosaicBertConfig.for_vocabulary(VOCABULARY, **own) for own in (mosaic, encoder))
    old, new = (step.Peer(step.as_in_a_run(config, device, dtype), device, dtype) for config in configs)
    case = Case(encoder["num_hidden_layers"], width, 128, GPU_ROWS if on_gpu else 4096 // width, full_rows=True)
    batch = {name: torch.where(ids > 0, ids % VOCABULARY, ids) for name, ids in step.make_batch(case, seed=0).items()}
    batches = [batch] * (step.GPU_STEPS_PER_ROUND if on_gpu else 1)
    turns = [[step.seconds_of(device, peer.steps, batches) for peer in (old, new)] for _ in range(1 + rounds)]
    return [old_seconds / new_seconds for old_seconds, new_seconds in turns[1:]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    device = usable_device(None)
    step.prepare_process(device)
    for recipe in args.recipes:
        ratios = speed_ratios(recipe, args.rounds, device)
        print(
            f"{recipe}: {statistics.median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%}) of MosaicBERT's speed"
        )


if __name__ == "__main__":
    main()
