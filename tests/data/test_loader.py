import gc
import json
import os
import shutil
import tempfile
import threading
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    CLS,
    MASK,
    PAD,
    SEP,
    WORDS,
    convert,
    full_disk,
    ids_of,
    make_documents,
    make_tokenizer,
    stored,
    write_lines,
)
from streaming import MDSWriter

from bert_recipes.config.load import load_recipe
from bert_recipes.data.dataset import MaskedDataset
from bert_recipes.data.loader import BatchLoader
from bert_recipes.data.masking import Masker
from bert_recipes.errors import UserError
from bert_recipes.tokenization.tokenizer import Tokenizer

DATASET = "train_loader.dataset"


@pytest.fixture(scope="module")
def tokenizer(tokenizer_dir):
    return Tokenizer(str(tokenizer_dir))


@pytest.fixture
def open_loader(tokenizer):
    def build(*overrides, training=True, size=8, tokenizer=tokenizer, **options):
        config = load_recipe("test/main", ["train_loader.drop_last=false", *overrides]).train_loader
        dataset = MaskedDataset(config.dataset, tokenizer, 0)
        dataset.describe("train")
        return BatchLoader(dataset, config, global_batch_size=size, training=training, **options)

    return build


def rows(batches, masked=False):
    """Each sequence as it was before masking, or as the model sees it."""
    return [
        tuple(np.where(masked | (row.labels == -100), row.input_ids, row.labels).tolist())
        for batch in batches
        for row in batch.split(1)
        if row.lengths
    ]


def write_shards(folder, column, encoding, values, **options):
    with MDSWriter(out=f"{folder}/train", columns={column: encoding}, **options) as writer:
        for value in values:
            writer.write({column: value})


def many_shards(folder, **options):
    values = [np.array([CLS, 5 + n, *[6] * 60, SEP]) for n in range(60)]
    write_shards(folder, "input_ids", "ndarray:int64", values, size_limit=3000, **options)
    return sorted(tuple(value.tolist()) for value in values)


def test_masking_is_80_10_10_and_spares_special_and_padding_ids(tokenizer):
    tokens = np.tile(np.arange(100), 4000)
    batch = Masker(tokenizer, 0.3, 0)(tokens, [100] * 4000, np.arange(4000), 1)
    picked = batch.labels != -100
    assert not picked[tokens < 5].any()
    assert (batch.input_ids[~picked] == tokens[~picked]).all()
    assert (batch.labels[picked] == tokens[picked]).all()
    assert picked[tokens >= 5].mean() == pytest.approx(0.3, abs=0.003)
    seen, original = batch.input_ids[picked], tokens[picked]
    assert [(seen == MASK).mean(), (seen == original).mean()] == pytest.approx([0.8, 0.1], abs=0.005)
    assert set(seen[(seen != MASK) & (seen != original)]) == set(range(5, 100))


def test_masks_change_in_training_and_not_in_evaluation(open_loader, data):
    for training in (True, False):
        loader = open_loader(*data, training=training)
        first, second = list(loader), list(loader)
        assert sorted(rows(first)) == sorted(rows(second))
        assert (sorted(rows(first, masked=True)) == sorted(rows(second, masked=True))) != training


@pytest.mark.parametrize(("ranks", "workers"), [(1, 2), (4, 0)])
def test_batches_and_masks_do_not_depend_on_ranks_or_workers(open_loader, data, corpus, ranks, workers):
    alone = open_loader(*data)
    shared = [open_loader(*data, rank=rank, ranks=ranks, workers=workers) for rank in range(ranks)]
    for _ in range(2):
        expected = list(alone)
        assert sorted(rows(expected)) == sorted(tuple(s.tolist()) for s in stored(corpus / "train/128", "input_ids"))
        for batch, *parts in zip(expected, *map(list, shared), strict=True):
            assert sorted(rows(parts, masked=True)) == sorted(rows([batch], masked=True))


@pytest.mark.parametrize(
    ("column", "encoding", "encode"),
    [
        ("text", "str", lambda text: text),
        ("tokens", "bytes", lambda text: np.array(ids_of(text), np.int64).tobytes()),
        ("input_ids", "ndarray:uint16", lambda text: np.array([CLS, *ids_of(text), SEP, PAD, PAD], np.uint16)),
    ],
)
def test_the_originals_shards_are_read_through_a_new_window_each_epoch(open_loader, capsys, column, encoding, encode):
    text = " ".join(WORDS[:35])
    write_shards("old", column, encoding, [encode(text)])
    loader = open_loader("data_local=old", "max_seq_len=12")
    assert "a different window each epoch" in capsys.readouterr().out
    windows = [rows(loader)[0] for _ in range(4)]
    assert all(len(window) == 12 and (window[0], window[-1]) == (CLS, SEP) for window in windows)
    assert len(set(windows)) == 4
    assert {token for window in windows for token in window[1:-1]} == set(ids_of(text))


def test_text_shards_have_another_order_at_another_length(open_loader):
    write_shards("old", "text", "str", WORDS[:64])
    short, long = (rows(open_loader("data_local=old", f"max_seq_len={length}")) for length in (128, 512))
    assert sorted(short) == sorted(long)
    assert set(short[:16]) != set(long[:16])


def test_the_view_follows_max_seq_len(open_loader, data, capsys):
    assert max(map(len, rows(open_loader(*data, "max_seq_len=16")))) == 16
    assert "window" not in capsys.readouterr().out
    assert max(map(len, rows(open_loader(*data, "max_seq_len=20")))) == 20
    assert "train/64, 50 samples; samples longer than 20 tokens are cut" in capsys.readouterr().out
    with pytest.raises(UserError, match="--max_seq_len 16 64 128 512 1024"):
        open_loader(*data, "max_seq_len=1024")


@pytest.mark.parametrize(
    ("weights", "counts"), [(("proportion=3", "proportion=1"), [30, 10]), (("repeat=2", "samples=5"), [40, 5])]
)
def test_streams_mix_by_weight_whatever_their_format(open_loader, tokenizer_dir, weights, counts):
    convert(write_lines(Path("a.txt"), ["w0"] * 20), "a", "--splits", "train", "--tokenizer", tokenizer_dir)
    write_shards("b", "text", "str", ["w1"] * 20)
    streams = [f"{DATASET}.streams.{s}" for s in ("a.local=a", f"a.{weights[0]}", "b.remote=b", f"b.{weights[1]}")]
    seen = Counter(row[1] for row in rows(open_loader("data_local=cache", *streams)))
    assert [seen[5], seen[6]] == counts


def test_another_tokenizer_is_refused(open_loader, data):
    other = Tokenizer(str(make_tokenizer("other", WORDS[::-1])))
    with pytest.raises(UserError, match="does not match"):
        open_loader(*data, tokenizer=other)
    write_shards("old", "tokens", "bytes", [np.array([5, 30_000]).tobytes()])
    with pytest.raises(UserError, match="do not match"):
        open_loader("data_local=old")


@pytest.mark.parametrize("workers", [0, 2])
def test_a_remote_is_cached_within_its_limit(open_loader, workers):
    expected = many_shards("remote", compression="zstd")
    limits = [f"{DATASET}.cache_limit=20000", f"{DATASET}.shuffle_block_size=10", f"{DATASET}.predownload=0"]
    assert sorted(rows(open_loader("data_local=cache", "data_remote=remote", *limits, workers=workers))) == expected
    assert 0 < sum(path.stat().st_size for path in Path("cache/train").glob("shard*")) <= 20000


def test_shards_are_fetched_ahead_of_their_use(open_loader, monkeypatch):
    many_shards("remote")
    monkeypatch.setattr("bert_recipes.data.dataset._SAMPLES_CHECKED", 1)
    loader = open_loader(
        "data_local=cache", "data_remote=remote", f"{DATASET}.shuffle=false", f"{DATASET}.predownload=40"
    )
    next(iter(loader))  # Five samples fill a shard, so this reads shards 0 and 1, and sample 40 is in shard 8.
    for thread in threading.enumerate():
        if "_predownload" in thread.name:
            assert thread.daemon  # Or a run that ends would wait for it.
            thread.join()
    assert sorted(path.name[6:11] for path in Path("cache/train").glob("shard*")) == ["00000", "00001", "00008"]


def test_s3_gives_the_same_batches(open_loader, data, corpus, bucket):
    for path in filter(Path.is_file, corpus.rglob("*")):
        bucket.upload_file(str(path), f"corpus/{path.relative_to(corpus)}")
    remote = open_loader("data_local=cache", f"data_remote=s3://{bucket.name}/corpus", workers=1)
    assert rows(remote, masked=True) == rows(open_loader(*data), masked=True)


@pytest.mark.parametrize("on_s3", [False, True])
def test_a_full_cache_is_not_blamed_on_the_shard(open_loader, corpus, bucket, on_s3):
    for path in filter(Path.is_file, corpus.rglob("*")):
        bucket.upload_file(str(path), f"corpus/{path.relative_to(corpus)}")
    remote = f"s3://{bucket.name}/corpus" if on_s3 else corpus
    loader = open_loader("data_local=cache", f"data_remote={remote}")
    with pytest.raises(UserError, match="Make room in data_local"), full_disk(1000):
        rows(loader)


def test_compressed_local_shards_are_read(open_loader, tokenizer_dir):
    documents = make_documents(9)
    convert(write_lines(Path("a.txt"), documents), "a", "--splits", "train", "--compression", "zstd")
    assert [path.name for path in Path("a/train").glob("shard*")] == ["shard.00000.mds.zstd"]
    assert sorted(rows(open_loader("data_local=a"))) == sorted((CLS, *ids_of(text), SEP) for text in documents)


def test_a_cache_of_another_corpus_is_refused(open_loader):
    many_shards("remote")
    write_shards("cache", "text", "str", ["w1"])
    with pytest.raises(UserError, match="holds other shards"):
        open_loader("data_local=cache", "data_remote=remote")


def test_the_only_copy_of_a_shard_is_never_evicted(open_loader, data):
    with pytest.raises(UserError, match="no other copy"):
        open_loader(*data, f"{DATASET}.cache_limit=1gb")


def test_damaged_local_data_is_named_at_the_start(open_loader, corpus):
    shard = Path(shutil.copytree(corpus, "copy"), "train/128/shard.00000.mds")
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(UserError, match=r"shard.00000.mds has .* bytes"):
        open_loader("data_local=copy")
    shard.unlink()
    with pytest.raises(UserError, match=r"shard.00000.mds is missing"):
        open_loader("data_local=copy")
    manifest = Path("copy/manifest.json")
    manifest.write_text(json.dumps({**json.loads(manifest.read_text()), "format_version": 99}))
    with pytest.raises(UserError, match="format_version 99"):
        open_loader("data_local=copy")


def test_pickles_in_shards_are_refused(open_loader):
    write_shards("old", "input_ids", "pkl", [[5, 6]])
    with pytest.raises(UserError, match="pickles"):
        open_loader("data_local=old")


def test_an_index_cannot_name_files_outside_its_folder(open_loader):
    many_shards("remote")
    index = Path("remote/train/index.json")
    index.write_text(index.read_text().replace("shard.00001", "../../shard.00001"))
    with pytest.raises(UserError, match="outside its folder"):
        open_loader("data_local=cache", "data_remote=remote")


class TestStreamingPatches:
    def test_a_flipped_bit_is_mended_in_a_cache_and_named_in_the_original(self, open_loader, capsys):
        expected = many_shards("remote", hashes=["xxh64"])
        for folder in (shutil.copytree("remote", "cache"), shutil.copytree("remote", "only")):
            shard = Path(folder, "train/shard.00004.mds")
            shard.write_bytes(shard.read_bytes()[:-16] + b"\7" + shard.read_bytes()[-15:])
        assert sorted(rows(open_loader("data_local=cache", "data_remote=remote"))) == expected
        assert "has been made again" in capsys.readouterr().err
        with pytest.raises(UserError, match=r"only/train/shard.00004.mds is corrupt"):
            rows(open_loader("data_local=only"))
        assert shard.exists()

    def test_two_live_datasets_keep_one_cache_within_its_limit(self, open_loader):
        expected = many_shards("remote")
        Path("cache/train").mkdir(parents=True)
        Path("cache/train/shard.00011.mds.1a2B3c4D").write_bytes(bytes(2000))  # From a download that was killed.
        options = ["data_local=cache", "data_remote=remote", f"{DATASET}.cache_limit=20000", f"{DATASET}.predownload=0"]
        loaders = [open_loader(*options, f"{DATASET}.shuffle_block_size=10", f"seed={n}", workers=n) for n in (0, 2)]
        for _ in range(3):
            for batches in zip(*zip(*loaders, strict=True), strict=True):
                assert sorted(rows(batches)) == expected
            assert sum(path.stat().st_size for path in Path("cache/train").glob("shard*")) <= 20000
        assert not Path("cache/train/shard.00011.mds.1a2B3c4D").exists()

    def test_the_limit_holds_for_shards_in_sub_folders(self, open_loader):
        expected = many_shards("remote")
        index = Path("remote/train/index.json")
        Path("remote/train/0").mkdir()
        for shard in index.parent.glob("shard*"):
            shard.rename(f"remote/train/0/{shard.name}")
        index.write_text(index.read_text().replace('"shard.', '"0/shard.'))
        options = [f"{DATASET}.cache_limit=20000", f"{DATASET}.predownload=0", f"{DATASET}.shuffle_block_size=10"]
        assert sorted(rows(open_loader("data_local=cache", "data_remote=remote", *options))) == expected
        assert sum(path.stat().st_size for path in Path("cache").rglob("shard*")) <= 20000

    def test_one_cache_serves_two_live_datasets(self, open_loader):
        expected = many_shards("remote")
        loaders = [open_loader("data_local=cache", "data_remote=remote") for _ in range(2)]
        assert [sorted(rows(loader)) for loader in loaders] == [expected] * 2

    @pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="shared memory has no folder here")
    def test_no_shared_memory_or_lock_file_can_be_left_behind(self, open_loader, monkeypatch):
        many_shards("remote")
        Path("temp").mkdir()
        monkeypatch.setattr(tempfile, "tempdir", str(Path("temp").resolve()))
        loader = open_loader("data_local=cache", "data_remote=remote")
        assert len(rows(loader)) == 60
        assert list(Path("/dev/shm").glob(f"{loader.dataset._cache._shm_prefix_int}*")) == []
        assert os.listdir("temp") == []  # noqa: PTH208
        name = str(loader.dataset._cache._shm_prefix_int)
        assert name in Path("/proc/self/maps").read_text()
        del loader
        gc.collect()
        assert name not in Path("/proc/self/maps").read_text()

    @pytest.mark.parametrize("workers", [0, 1])
    def test_a_failed_download_is_named_and_can_be_tried_again(self, open_loader, workers):
        expected = many_shards("remote")
        options = ["data_local=cache", "data_remote=remote", f"{DATASET}.download_retry=1", f"{DATASET}.predownload=0"]
        loader = open_loader(*options, training=False, workers=workers)
        shutil.rmtree("cache/train")
        Path("cache/train").mkdir()
        Path("remote/train/shard.00003.mds").rename("away")
        with pytest.raises(UserError, match=r"^The shard remote/train/shard.00003.mds cannot be fetched"):
            rows(loader)
        Path("away").rename("remote/train/shard.00003.mds")
        assert sorted(rows(loader)) == expected
