"""The code in a model card, which gives the answers of `predict` without this package."""

from string import Template

from bert_recipes.data.inputs import MARGINS_A_WINDOW, SPACE_TOKENS
from bert_recipes.encoders.loading import Trained
from bert_recipes.inference.task_settings import answer_settings, marks_entities
from bert_recipes.labelled.spans import MARKED
from bert_recipes.tokenization.word_breaks import UNSPACED
from bert_recipes.tokenization.word_rules import HAN, WORD

_PIPELINE = """from transformers import pipeline

predict = pipeline("$pipeline", $source$options)"""

_LOADING = """${imports}import torch
from transformers import $auto_class, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained($source)
model = $auto_class.from_pretrained($source)
"""

_SUMMARIES = """settings = getattr(model.config, "task_specific_params", None) or {}
prefix = settings.get("summarization", {}).get("prefix", "")


@torch.no_grad()
def predict(text):
    inputs = tokenizer(prefix + text, truncation=True, max_length=$length, return_tensors="pt")
    written = model.generate(input_ids=inputs.input_ids, attention_mask=inputs.attention_mask)[0]
    return {"summary_text": tokenizer.decode(written[written < len(tokenizer)], skip_special_tokens=True).strip()}"""

_WORDS = """UNSPACED = regex.compile($unspaced)


def divided(start, end, is_edge):
    return itertools.pairwise([start, *filter(is_edge, range(start + 1, end)), end])


def word_breaks(text):
    from icu4py.breakers import WordBreaker  # pip install icu4py

    return {*itertools.accumulate(map(len, WordBreaker(text, "und")))}


"""
_WORDS_OF_ENTITIES = """def find_words(text):
    affixes = {*model.config.bert_recipes.get("affixes", ())}
    breaks = $breaks if UNSPACED.search(text) else ()
    edges = {at for at in breaks if UNSPACED.search(text[at - 1 : at + 1])}
    edges |= {edge for found in regex.finditer(r"$han", text) for edge in found.span()}
    for found in regex.finditer(r"$word", text):
        for a, b in divided(*found.span(), lambda at: at in edges):
            yield from divided(a, b, lambda at: affixes & {text[a:at] + "-", "-" + text[at:b]})


def group(tags):
    kind, start, closed = None, 0, False
    for index, tag in enumerate([*tags, "O"]):
        role, own = "I", None if tag.upper() == "O" else tag
        if found := regex.fullmatch(r"$marked", tag, regex.I):
            role, own = (found["role"] or found["role_last"]).upper(), found["kind"] or found["kind_first"] or ""
        if own != kind or role in "BSU" or closed:
            if kind is not None:
                yield kind, start, index
            kind, start = own, index
        closed = role in "ESLU"
"""
_OTHER_WORDS = """def find_words(text):
    edges = word_breaks(text)$characters
    for found in regex.finditer(r"\\S+", text):
        yield from divided(*found.span(), lambda at: at in edges)


def group(tags):
    return ((tag, index, index + 1) for index, tag in enumerate(tags))
"""
_CHARACTERS = " | {edge for found in UNSPACED.finditer(text) for edge in found.span()}"
_WITHOUT_SPACES = """
        if UNSPACED.search(text[start:end]):
            ids = [token for token in ids if tokenizer.convert_ids_to_tokens(token) not in $spaces]"""
_TAGS = """

@torch.no_grad()
def predict(text):
    room, margin, places, words = $room, $margin, [*find_words(text)], []
    for start, end in places:
        ids = tokenizer.encode(" " * bool(words) + text[start:end], add_special_tokens=False)$without_spaces
        words.append(ids[: room - margin] or [$placeholder])
    starts, best = [*itertools.accumulate(map(len, words), initial=0)], []
    while (begin := len(best)) < len(words):  # Each window has a margin of its neighbours' words.
        first = bisect.bisect_left(starts, starts[begin] - margin)
        last = bisect.bisect_right(starts, starts[first] + room) - 1
        stop = last if last == len(words) else max(bisect.bisect_left(starts, starts[last] - margin), begin + 1)
        ids = torch.tensor([$before + [*itertools.chain(*words[first:last])] + $after])
        scores = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits[0, $first:].softmax(1)
        best += [scores[start - starts[first]].max(0) for start in starts[begin:stop]]
    entities = []
    for kind, first, stop in group([model.config.id2label[int(tag)] for _, tag in best]):
        start, end = places[first][0], places[stop - 1][1]
        score = sum(float(score) for score, _ in best[first:stop]) / (stop - first)
        entities.append({"entity_group": kind, "score": score, "word": text[start:end], "start": start, "end": end})
    return entities"""

_ANSWERS = """

def tokens_of(context, start, end, splits):
    found = tokenizer(context[start:end], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
    afters = [start + a for a, _ in found.offset_mapping[1:]] + [end]
    for token, (a, b), after in zip(found.input_ids, found.offset_mapping, afters):
        a, b = start + b - len(context[start + a : start + b].lstrip()), start + b
        while b < end and (combining(context[b]) or (b < after and category(context[b])[0] == "M")):
            b += 1
        cuts = [a + cut for cut in splits.get(context[a:b], ())]
        for edges in itertools.pairwise([a - (context[a - 1 : a] == " "), *cuts, b]) if cuts else ():
            yield from tokens_of(context, *edges, {})
        if not cuts:
            yield token, a, b


@torch.no_grad()
def predict(question, context):
    asked = $before + tokenizer.encode(question, add_special_tokens=False)[:$question] + $between
    tokens = [*tokens_of(context, 0, len(context), model.config.bert_recipes.get("split_tokens", {}))]
    size = $length - len(asked) - $after_count
    shared = max(min($overlap, size // 2), min($whole_answer - 1, size * 3 // 4))
    best, empty, start, end = -torch.inf, torch.inf, 0, 0
    for at in range(0, max(len(tokens) - shared, 1) if tokens else 0, size - shared):
        window = tokens[at : at + size]
        ids = torch.tensor([asked + [token for token, _, _ in window] + $after])
        output = model(input_ids=ids, attention_mask=torch.ones_like(ids)$segments)
        starts, ends = output.start_logits[0], output.end_logits[0]
        empty, inside = min(empty, starts[0] + ends[0]), slice(len(asked), len(asked) + len(window))
        sums = starts[inside, None] + ends[None, inside]
        sums[~torch.ones_like(sums, dtype=bool).triu().tril($longest_answer - 1)] = -torch.inf
        if sums.max() > best:
            first, last = divmod(int(sums.argmax()), len(window))
            best, start, end = sums.max(), window[first][1], window[last][2]$no_answer
    return {"answer": context[start:end], "start": start, "end": end}"""
_NO_ANSWER = """
    if empty > best:
        start = end = 0"""
_SEGMENTS = ", token_type_ids=(torch.arange(ids.shape[1])[None] >= len(asked) - {}).long()"


def _filled(template: str, **values: object) -> str:
    return Template(template).substitute(values)


def _tagging(trained: Trained, length: int) -> str:
    tokenizer, metadata = trained.tokenizer, trained.metadata
    assert tokenizer
    by_character, room = metadata.get("unspaced") == "characters", tokenizer.room(length)
    are_entities = marks_entities(metadata, [*trained.model.config.id2label.values()])
    return _filled(
        _WORDS + (_WORDS_OF_ENTITIES if are_entities else _OTHER_WORDS) + _TAGS,
        unspaced=ascii(UNSPACED.pattern),
        breaks="range(len(text))" if by_character else "word_breaks(text)",
        characters=_CHARACTERS * by_character,
        han=HAN,
        word=WORD,
        marked=MARKED.pattern,
        room=room,
        margin=room // MARGINS_A_WINDOW,
        without_spaces=_filled(_WITHOUT_SPACES, spaces=SPACE_TOKENS) * ("unspaced" in metadata),
        placeholder=tokenizer.mask_id if tokenizer.unknown_id < 0 else tokenizer.unknown_id,
        before=tokenizer.prefix,
        after=tokenizer.suffix,
        first=len(tokenizer.prefix),
    )


def _answering(trained: Trained, length: int, has_segments: bool) -> str:
    assert trained.tokenizer
    settings, (before, between, after, in_first) = answer_settings(trained.metadata), trained.tokenizer.pair_template
    return _filled(
        _ANSWERS,
        **settings._asdict(),
        length=length,
        question=(length - len(before + between + after)) // 2,
        before=before,
        between=between,
        after=after,
        after_count=len(after),
        segments=_SEGMENTS.format(len(between) - in_first) if has_segments and in_first is not None else "",
        no_answer=_NO_ANSWER * settings.unanswerable,
    )


def usage_code(trained: Trained, source: str, has_segments: bool) -> str:
    """Returns code that defines `predict`. `source` is the arguments of `from_pretrained`."""
    head, length = trained.head, trained.finetuned_length or trained.default_length
    if trained.tokenizer is None or head.name not in ("tag", "answer", "summarize"):
        options = f", truncation=True, max_length={length}" if head.name == "classify" else ""
        return _filled(_PIPELINE, pipeline=head.pipeline, source=source, options=options)
    if head.name == "tag":
        imports, code = "import bisect\nimport itertools\n\nimport regex\n", _tagging(trained, length)
    elif head.name == "answer":
        imports, code = (
            "import itertools\nfrom unicodedata import category, combining\n\n",
            _answering(trained, length, has_segments),
        )
    else:
        imports, code = "", _filled(_SUMMARIES, length=length)
    return _filled(_LOADING, imports=imports, auto_class=head.auto_class.__name__, source=source) + code
