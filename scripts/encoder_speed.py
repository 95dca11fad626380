"""What the encoder's options cost: `python scripts/encoder_speed.py encoder-tiny encoder-base`.

Times a masked-LM step of each recipe's model against a MosaicBERT of the same size, in turns and on the same batches.
"""

import argparse
import statistics
import time

import torch

from bert_recipes.benchmarks.step import HEAD_SIZE, Case, Peer, make_batch, prepare_process
from bert_recipes.config.load import load_recipe
from bert_recipes.config.parsing import to_plain
from bert_recipes.model import MosaicBertConfig, MosaicBertForMaskedLM

CPU = torch.device("cpu")
VOCABULARY = 8192  # A larger one would hide the blocks' cost behind the head's.
SHARED = ("num_hidden_layers", "hidden_size", "intermediate_size", "hidden_dropout_prob")


def seconds_a_step(peer: Peer, batch: dict[str, torch.Tensor]) -> float:
    began = time.perf_counter()
    peer.steps([batch])
    return time.perf_counter() - began


def speed_ratios(recipe: str, rounds: int) -> list[float]:
    stated = to_plain(load_recipe(recipe, []).model.model_config)
    encoder = {name: value for name, value in stated.items() if value is not None}
    mosaic = {**{name: encoder[name] for name in SHARED}, "num_attention_heads": encoder["hidden_size"] // HEAD_SIZE}
    models = (MosaicBertForMaskedLM(MosaicBertConfig.for_vocabulary(VOCABULARY, **own)) for own in (mosaic, encoder))
    old, new = (Peer(model, CPU, torch.float32) for model in models)
    rows = 4096 // encoder["hidden_size"]
    batch = make_batch(Case(encoder["num_hidden_layers"], encoder["hidden_size"], 128, rows, full_rows=True), seed=0)
    batch = {name: torch.where(values > 0, values % VOCABULARY, values) for name, values in batch.items()}
    return [seconds_a_step(old, batch) / seconds_a_step(new, batch) for _ in range(1 + rounds)][1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="+")
    parser.add_argument("--rounds", type=int, default=11)
    args = parser.parse_args()
    prepare_process(CPU)
    for recipe in args.recipes:
        ratios = speed_ratios(recipe, args.rounds)
        print(
            f"{recipe}: {statistics.median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%}) of MosaicBERT's speed"
        )


if __name__ == "__main__":
    main()
