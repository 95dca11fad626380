"""Invented pages in several scripts, and what `clean` has made of them."""

import gzip
import json
import os
import random
import signal
import sys
from pathlib import Path

from helpers import command, write_lines

from bert_recipes.cleaning import clean as cleaning
from bert_recipes.cleaning import lines
from bert_recipes.corpus import groups

SYLLABLES = {
    "latin": [first + second for first in "bdfgklmnprstv" for second in "aeiouåé"],
    "cyrillic": [first + second for first in "бдклмнпрст" for second in "аеиоуя"],
    "devanagari": [first + second for first in "कगतदनपबमरलस" for second in ("", "ा", "ि", "ु", "े")],
    "han": [chr(code) for code in range(0x4E00, 0x5200)],
    "thai": "บ้าน น้ำ เมือง คน กิน เดิน ใหญ่ เล็ก ตลาด ถนน ฝน ดอกไม้ ทะเล ภูเขา หนังสือ ครู ข้าว รถ แมว นก ร้อน เย็น ซื้อ ขาย".split(),  # noqa: SIM905
}
MENU = ["Home | News | Sport | Contact", "Log in"]
BANNER = "We use cookies to give you the best experience of this site, and by reading on you agree that we may do so."


def sentence(rng, script="latin", words=12):
    space = "" if script in ("han", "thai") else " "
    text = space.join("".join(rng.choices(SYLLABLES[script], k=rng.randint(1, 3))) for _ in range(words))
    return text + "。" if script == "han" else f"{text.capitalize()}."


def articles(count, script="latin", seed=0, paragraphs=4):
    rng = random.Random(seed)
    return [
        "\n".join(" ".join(sentence(rng, script) for _ in range(3)) for _ in range(paragraphs)) for _ in range(count)
    ]


def edited(text, seed=0, edits=3):
    rng = random.Random(seed)
    for _ in range(edits):
        place = rng.randrange(1, len(text) - 1)
        text = f"{text[:place]}{rng.choice(text.replace(chr(10), ''))}x{text[place:]}"
    return text


def page(body, number):
    return "\n".join([*MENU, f"Published {number % 28 + 1}.{number % 11 + 1}.{1990 + number}", body, BANNER])


def write_pages(path, texts):
    return write_lines(Path(path), [json.dumps({"text": text}) for text in texts])


def records(folder):
    files = sorted(Path(folder).glob("*.jsonl.gz"))
    return [json.loads(line) for path in files for line in gzip.decompress(path.read_bytes()).decode().splitlines()]


def kept(folder="out"):
    return [record["text"] for record in records(folder)]


def removed(folder="out"):
    return records(Path(folder, ".removed"))


def shrink(patch=setattr):
    patch(cleaning, "SHARD_CHARACTERS", (9000, 9000))
    patch(groups, "GROUP_BYTES", (1, 1))
    patch(lines, "_KEYS_A_TASK", 200)


def run_until_killed(folder, marker, victim):
    """Kills the command, or one task once, just before a file is renamed to a path with that marker."""
    os.chdir(folder)
    shrink()
    leader = os.getpid()

    def watch(event, arguments):
        if event == "os.rename" and marker in str(arguments[1]) and not Path("struck").exists():
            Path("struck").touch()
            for process in (leader, os.getpid()) if victim == "command" else (os.getpid(),):
                os.kill(process, signal.SIGKILL)

    sys.addaudithook(watch)
    command("clean", "--dataset", "in", "--out", "out", "--workers", 1)
