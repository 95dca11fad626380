from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import CLS, MASK, SEP, convert, refusal, state, stored, train


def write_shard(path, length, variable=False, rows=24, mask=MASK):
    """Gives the sequences as they were before masking, and their segment ids."""
    rng, columns, truth = np.random.default_rng(length + rows), {}, []
    for _ in range(rows):
        first, second = (rng.integers(5, 97, rng.integers(8, length // 2 - 2)).tolist() for _ in range(2))
        ids, segments = np.array([CLS, *first, SEP, *second, SEP]), [0] * (len(first) + 2) + [1] * (len(second) + 1)
        positions = np.sort(rng.choice(np.flatnonzero(ids > 4), 12, replace=False))
        masked = ids.copy()
        masked[positions] = [*[mask] * 11, 50]
        truth.append((ids.tolist(), segments))
        row = {"input_ids": masked, "segment_ids": segments, "masked_lm_positions": positions}
        row |= {"masked_lm_ids": ids[positions]} | ({} if variable else {"input_mask": np.ones(len(ids))})
        for name, values in row.items():
            width = len(values) if variable else 20 if name.startswith("masked") else length
            columns.setdefault(name, []).append(np.pad(values, (0, width - len(values))).astype(np.int16))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file["next_sentence_labels"] = np.zeros(rows, np.int8)
        for name, values in columns.items():
            if variable:
                column = file.create_dataset(name, (rows,), h5py.vlen_dtype(np.int16))
                for number, value in enumerate(values):
                    column[number] = value
            else:
                file[name] = np.array(values, np.int32)
    return truth


def sequences(folder):
    return [
        (a.tolist(), b.tolist())
        for a, b in zip(stored(folder, "input_ids"), stored(folder, "token_type_ids"), strict=True)
    ]


@pytest.mark.parametrize("variable", [False, True])
def test_the_original_tokens_and_segments_are_restored_in_a_view_for_each_length(tokenizer_dir, variable):
    ending = "hdf" if variable else "hdf5"
    truth = {
        f"{split}/{length}": write_shard(f"in/{length}/books_{name}_0.{ending}", length, variable, rows)
        for length in (128, 512)
        for split, name, rows in (("train", "training", 24), ("val", "test", 5))
    }
    manifest = convert("in", "out", "--tokenizer", tokenizer_dir)
    assert {view: sequences(f"out/{view}") for view in truth} == truth
    assert manifest["splits"]["train"]["tokens"] == sum(len(ids) - 3 for ids, _ in truth["train/128"])


@pytest.mark.parametrize("model", ["mosaic_bert", "hf_bert"])
def test_segment_ids_reach_the_model_in_both_phases_and_in_a_cut_window(tokenizer_dir, model):
    for length in (128, 512):
        write_shard(f"in/{length}/a.hdf5", length)
    convert("in", "out", "--tokenizer", tokenizer_dir)
    for length in (128, 300):
        run = [f"model.name={model}", "max_duration=2ba", f"max_seq_len={length}", f"save_folder=run{length}"]
        train("data_local=out", "device=cpu", *run)
        (optimizer,) = state(f"run{length}")["optimizers"].values()
        assert optimizer["state"]["model.bert.embeddings.token_type_embeddings.weight"]["exp_avg"][1].any()


def test_mistakes_are_named(tokenizer_dir, capsys):
    write_shard("in/a.h5", 128)
    write_shard("other/a.h5", 128, mask=77)
    Path("a.txt").write_text("w1")
    Path("cut.h5").write_bytes(Path("in/a.h5").read_bytes()[:2000])
    tokenizer = ["--tokenizer", tokenizer_dir]
    for inputs, flags, message in (
        ("in", [], "Name their vocabulary"),
        ("in", [*tokenizer, "--max_seq_len", 64], "own lengths, 128"),
        ("other", tokenizer, "mask token has id 77"),
        (["in", "a.txt"], tokenizer, "cannot go into one corpus"),
        ("cut.h5", tokenizer, "cannot be read"),
    ):
        assert message in refusal(capsys, convert, inputs, "out", *flags)


def test_mlperfs_eval_file_is_not_trained_on(tokenizer_dir):
    write_shard("in/2048_shards/part_00000_of_02048.hdf5", 128)
    write_shard("in/eval/part_eval_10k.hdf5", 128, rows=5)
    splits = convert("in", "out", "--tokenizer", tokenizer_dir)["splits"]
    assert [split["documents"] for split in splits.values()] == [24, 5]
