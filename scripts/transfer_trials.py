"""Repeats the trials in docs/performance.md: `python scripts/transfer_trials.py DATA OUT`.

Every run gets the same time on one thread. A finished step is skipped, and an interrupted run resumes.
"""

import argparse
import shutil
from pathlib import Path

from time_to_quality import bert_recipes, log_of
from trials import PLAIN

from bert_recipes.runlog import METRICS, parse_log

TEACHER = "distilbert/distilbert-base-uncased"
SHARED = "device=cpu max_duration=5m eval_interval=0ba eval_subset_num_batches=12 global_eval_batch_size=8 probes=null"
SMALL_STEPS = "global_train_batch_size=4 device_train_microbatch_size=4"
TRANSFER = f"language-transfer data_local=OUT/norwegian {SMALL_STEPS}"
FROM_SCRATCH = f"model.name=hf_bert model.pretrained_model_name={TEACHER} unigram_bias=true load_mode=auto freeze=null"
STUDENT = f"distillation data_local=OUT/english load_path=OUT/student {SMALL_STEPS}"
RUNS = {
    "moved": f"{TRANSFER} load_path=OUT/moved-start",
    "random-embeddings": f"{TRANSFER} load_path=OUT/random-start",
    "scratch-encoder-tiny": f"{PLAIN} data_local=OUT/norwegian model.model_config.hidden_dropout_prob=0.1",
    "scratch-distilbert": f"{TRANSFER} {FROM_SCRATCH}",
    "distilled": f"{STUDENT} task.teacher={TEACHER}",
    "student-alone": f"{STUDENT} task=mlm",
}


def with_random_new_rows(moved: Path, out: Path) -> None:
    """Draws the new tokens' rows with the mean and the spread of the shared ones, which stay."""
    import torch
    from transformers import AutoModelForMaskedLM

    from bert_recipes.adapting.vocabulary import match_tokens
    from bert_recipes.tokenization.tokenizer import Tokenizer

    is_shared = torch.tensor(match_tokens(Tokenizer(TEACHER), Tokenizer(str(moved))).is_shared)
    model = AutoModelForMaskedLM.from_pretrained(moved)
    torch.manual_seed(0)
    for table in (model.get_input_embeddings().weight.data, model.get_output_embeddings().bias.data):
        kept = table[is_shared]
        table[~is_shared] = kept.mean(0) + kept.std(0) * torch.randn_like(table[~is_shared])
    shutil.copytree(moved, out)
    model.save_pretrained(out)


def prepare(data: Path, out: Path) -> None:
    text = out / "norwegian.txt"
    text.write_bytes(b"".join(path.read_bytes() for path in sorted(data.glob("languages/no_*"))))
    wikipedia = data / "prose" / "wikipedia-00.jsonl.xz"
    commands = {
        "tokenizer": f"tokenizer --dataset {text} --vocab_size 4000 --out",
        "moved-start": f"adapt --dataset {text} --tokenizer {out}/tokenizer {TEACHER}",
        "norwegian": f"convert --dataset {text} --tokenizer {out}/tokenizer --pack --val_fraction 0.1 --out_root",
        "student": f"adapt --layers 2 {TEACHER}",
        "english": f"convert --dataset {wikipedia} --tokenizer {TEACHER} --val_fraction 0.05 --out_root",
    }
    for name, command in commands.items():
        is_conversion = command.startswith("convert")  # One that was interrupted has a folder, and resumes.
        if not (out / name / ("manifest.json" if is_conversion else "")).exists():
            bert_recipes(*command.split(), out / name, output=log_of(out / name))
    if not (out / "random-start").exists():
        with_random_new_rows(out / "moved-start", out / "random-start")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="has languages/no_*.txt and prose/wikipedia-00.jsonl.xz")
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    args.out.mkdir(exist_ok=True)
    prepare(args.data, args.out)
    print(f"{'run':<24} steps  minutes  first loss  last loss  accuracy")
    for name, words in RUNS.items():
        recipe, *overrides = words.replace("OUT", str(args.out)).split()
        folder = args.out / name
        bert_recipes("train", recipe, *SHARED.split(), *overrides, f"save_folder={folder}", output=log_of(folder))
        lines = parse_log((folder / METRICS).read_text())
        evaluations = [line for line in lines if "eval_loss" in line]
        first, last = evaluations[0], evaluations[-1]
        minutes = sum(line.get("seconds", 0) for line in lines) / 60
        before = f"{first['eval_loss']:.3f}" if first["step"] == 0 else ""
        print(
            f"{name:<24}{last['step']:6}{minutes:9.1f}{before:>12}{last['eval_loss']:11.3f}{last['eval_accuracy']:10.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
