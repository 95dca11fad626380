"""What each step of `clean` removes, and what it must leave."""

import base64
import json
import random
from collections import Counter
from pathlib import Path

import pytest
from crawls import BANNER, MENU, SYLLABLES, articles, edited, kept, page, records, removed, sentence, write_pages
from helpers import write_csv, write_lines
from pyarrow import parquet, table

from bert_recipes import UserError, clean
from bert_recipes.cleaning.addresses import masked
from bert_recipes.cleaning.broken import fault_of

NORWEGIAN = [
    "Fiskerne dro ut tidlig om morgenen, men måtte snu da vinden økte utover dagen. På kaia sto familiene og ventet, "
    "og ingen av dem ville gå hjem før den siste båten var trygt fortøyd.",
    "Kommunen har vedtatt å bygge en ny skole ved elva, selv om mange foreldre mener at veien dit er for farlig. "
    "Arbeidet begynner til våren, og skal etter planen være ferdig om to år.",
    "Hun hadde aldri sett så mye snø før, og ble stående lenge ved vinduet uten å si noe. Etterpå kledde hun på seg, "
    "hentet spaden i kjelleren og begynte å måke en smal sti ned til postkassen.",
    "Ja, takk.",
]
ENGLISH = (
    "The library will be closed for the whole of next week while the roof is being repaired. Books that are due in "
    "that time may be returned afterwards, and nobody will have to pay a fine for them."
)


def cleaned(texts, **flags):
    report = clean(write_pages("in.jsonl", texts), "out", **flags)
    assert len(kept()) + len(removed()) == report["read"]["documents"] == len(texts)
    return report


@pytest.mark.parametrize("script", SYLLABLES)
def test_copies_go_in_any_script_and_the_first_of_them_stays(script):
    good = articles(30, script)
    cleaned([*good, *good[:4], *(edited(text, number) for number, text in enumerate(good[4:14]))])
    assert kept() == good
    assert [record["reason"] for record in removed()] == ["exact_copy"] * 4 + ["near_copy"] * 10
    assert [record["copy_of"] for record in removed()] == [record["id"] for record in records("out")[:14]]


def test_documents_that_share_only_a_paragraph_both_stay():
    good = articles(40)
    good += [
        f"{text.splitlines()[0]}\n{own}" for text, own in zip(good, articles(40, seed=1, paragraphs=3), strict=True)
    ]
    cleaned(good)
    assert kept() == good


@pytest.mark.parametrize("script", ["latin", "han"])
def test_menus_and_banners_go_and_a_much_copied_article_stays_whole_once(script):
    good = articles(60, script)
    copies = [edited(good[0], number, edits=1) for number in range(20)]
    report = cleaned([page(text, number) for number, text in enumerate(good + copies)])
    assert kept() == good
    assert report["removed"]["repeated_lines"]["passages"] == 80 * 4


def test_short_texts_are_no_copies_for_sharing_a_large_frame():
    frame, bodies = articles(1, paragraphs=5)[0], articles(30, seed=1, paragraphs=1)
    cleaned([f"{frame}\n{body}" for body in bodies], allow_most="lines")
    assert kept() == bodies


def test_a_reprinted_article_stays_once_though_each_site_has_its_own_comments():
    good, comments = articles(30, paragraphs=8), articles(6, seed=1, paragraphs=1)
    reprints = [f"{good[0]}\n{comment}" for comment in comments]
    cleaned([*reprints, *good[1:]])
    assert kept() == [reprints[0], *good[1:]]


def test_dates_and_banners_go_from_the_middle_of_a_page_without_spaces():
    good = articles(20, "han")
    frame = "\n发布于{}年3月5日\n本网站使用Cookie，继续浏览即表示您同意。\n"
    cleaned([text.replace("\n", frame.format(2000 + number), 1) for number, text in enumerate(good)])
    assert kept() == good


def test_a_common_reply_stays_in_a_story_and_an_advertisement_goes():
    good = [text.replace("\n", "\n“Yes, sir.”\n", 1) for text in articles(20)]
    cleaned([text.replace("”\n", "”\nAdvertisement\n") + f"\n{MENU[1]}." for text in good])
    assert kept() == good


GOOD = articles(1)[0]
BROKEN = {
    "wrong encoding": [text.encode().decode("cp1252", "replace") for text in (NORWEGIAN[0], ENGLISH + " ‘a’ – b")]
    + [articles(1, script)[0].encode().decode("latin-1") for script in ("cyrillic", "han")],
    "unreadable characters": [GOOD.replace("å", "\ufffd"), GOOD.replace("a", "\x02")],
    "markup": [f'<div class="post"><a href="/a/b">{GOOD[:90]}</a></div>'],
    "few letters": ["12.5 | 13.1 | 99.0 km\n" * 3, "#$%^ &*() ---- !!! a", "😀"],
    "encoded data or links": [base64.b64encode(random.Random(0).randbytes(300)).decode()],
    "repetition": ["Buy cheap shoes here now. " * 20, "买便宜的鞋子。" * 30, "a" * 59 + " " + "ø" * 300],
}


@pytest.mark.parametrize(("fault", "text"), [(fault, text) for fault, texts in BROKEN.items() for text in texts])
def test_broken_text_is_told(fault, text):
    assert fault_of(text) in ({fault} if fault != "wrong encoding" else {fault, "unreadable characters"})


@pytest.mark.parametrize(
    "text",
    [
        *(articles(1, script)[0] for script in SYLLABLES),
        *NORWEGIAN,
        "«NÅ» og «PÅ» er ord.",
        "Il a été élu à « la » mairie, là\u00a0: déjà\u00a0!",
        "Ọ̀pọ̀lọpọ̀ ènìyàn ló wá.",
        "In 1999, 12 of the 40 ships sailed 3,000 km.",
        f"If a < b and c > d, write to <email>. {ENGLISH} \ufffd",
    ],
)
def test_ordinary_text_is_not_broken(text):
    assert fault_of(text) is None


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("Skriv til åse.o'neil+x@post.example.no.", "Skriv til <email>."),
        ("请发邮件到li_2@example.cn或者打电话", "请发邮件到<email>或者打电话"),
        ("From 203.0.113.7, 8.8.8.8:53 and (10.0.0.1).", "From <ip>, <ip>:53 and (<ip>)."),
        ("Server v 192.168.001.010", "Server v <ip>"),
        ("IP:192.0.2.1 地址192.0.2.2。", "IP:<ip> 地址<ip>。"),
        ("At 2001:db8::8a2e:370:7334: or [fe80::1ff:fe23:4567]:80", "At <ip>: or [<ip>]:80"),
        ("2001:0db8:85a3:0000:0000:8a2e:0370:7334 ::ffff:192.0.2.1", "<ip> <ip>"),
        ("Version 1.2.3.4, v2.0.1.3, 1.2.3.4.5, 1.000.000.000, 12:30:45, std::add, @anna and 5@2.50", None),
    ],
)
def test_addresses_are_masked_and_what_only_looks_like_one_is_not(text, wanted):
    assert masked(text, Counter()) == (wanted or text)


def test_no_address_is_in_the_removed_documents_or_the_report():
    good = [f"{text} Write to anna@example.org at 203.0.113.7." for text in ("Hello there.", *articles(3))]
    report = cleaned([*good, good[0]])
    assert report["masked"] == {"emails": 5, "ips": 5}
    assert removed()[0]["text"] == "Hello there. Write to <email> at <ip>."
    assert "anna@" not in json.dumps([kept(), report])


def test_other_languages_go_as_documents_and_as_paragraphs():
    mixed = "\n".join([NORWEGIAN[0], ENGLISH, NORWEGIAN[1]])
    report = cleaned([mixed, ENGLISH, *NORWEGIAN[2:]], language="nb-NO")
    assert kept() == ["\n".join(NORWEGIAN[:2]), *NORWEGIAN[2:]]
    assert [(record["reason"], record["detail"]) for record in removed()] == [("language", "en")]
    assert report["removed"]["language"]["passages"] == 1


def test_an_unknown_language_is_refused_and_a_wrong_one_stops_the_cleaning():
    with pytest.raises(UserError, match=r"--language wo is unknown.*Leave --language out.* yo "):
        cleaned(NORWEGIAN, language="wo")
    assert not Path("out").exists()
    with pytest.raises(UserError, match=r"as other languages \(no \d.*Check --language"):
        cleaned(NORWEGIAN, language="tr")
    assert not kept()
    cleaned([*NORWEGIAN, ENGLISH], language=["no", "en"])
    assert kept() == [*NORWEGIAN, ENGLISH]


def beir(texts):
    write_lines(Path("beir/corpus.jsonl"), [json.dumps({"_id": "d", "title": "", "text": text}) for text in texts[1:]])
    write_lines(Path("beir/queries.jsonl"), [json.dumps({"_id": "q", "text": texts[0]})])
    return write_lines(Path("beir/qrels/test.tsv"), ["q\td\t1"]).parents[1]


def tokens(text):
    return [*text] if text.endswith("。") else [*text[:-1].split(), "."]


def conll(texts, name="sets/test.conll"):
    return write_lines(Path(name), [line for text in texts for line in (*(f"{w}\tO" for w in tokens(text)), "")])


def as_parquet(texts):
    parquet.write_table(table({"premise": texts, "label": [0] * len(texts)}), "test.parquet")
    return "test.parquet"


FORMS = {
    "lines": lambda texts: write_lines(Path("test.txt"), [text.upper() for text in texts]),
    "csv": lambda texts: write_csv("test.csv", [(7, text, "good") for text in texts], ("id", "any name", "label")),
    "tsv": lambda texts: write_lines(Path("test.tsv"), [f'1\t"{text}' for text in texts]),
    "fasttext": lambda texts: write_lines(Path("test.txt"), [f"__label__a {text}" for text in texts]),
    "squad": lambda texts: write_lines(Path("test.json"), [json.dumps({"data": [{"qas": [{"q": t} for t in texts]}]})]),
    "tokens": lambda texts: write_lines(Path("test.jsonl"), [json.dumps({"tokens": tokens(text)}) for text in texts]),
    "conll in a folder": lambda texts: conll(texts).parent,
    "a word a line": lambda texts: conll(texts, "test.txt"),
    "parquet": as_parquet,
    "beir": beir,
}


@pytest.mark.parametrize("form", FORMS)
def test_sentences_of_an_excluded_file_go_and_the_text_around_them_stays(form):
    rng = random.Random(5)
    tests = [sentence(rng, words=count) for count in (20, 7, 4)] + [sentence(rng, "han")]
    good = articles(4)
    tests[1] = tests[1].replace(" ", " anna@example.org ", 1)
    planted = [text.replace(". ", f". {test} ", 1) for text, test in zip(good, tests, strict=True)]
    in_passing = f"{good[0][:20]} {tests[2][:-1].lower()} {articles(1, seed=3)[0]}"
    cleaned([*planted, in_passing, tests[0].replace(" ", "\n", 8)], exclude=FORMS[form](tests))
    assert [" ".join(text.split()) for text in kept()] == [" ".join(text.split()) for text in (*good, in_passing)]
    assert [record["reason"] for record in removed()] == ["excluded"]


def test_a_skipped_step_leaves_what_it_would_remove():
    texts = [f"{text}\n{BANNER}" for text in articles(8)] * 2 + ["#### 1 2 3 a@example.org"]
    report = cleaned(texts, skip=["lines", "broken", "copies", "addresses"])
    assert (kept(), report["removed"], report["masked"]) == (texts, {}, None)
