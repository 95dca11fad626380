"""Texts in, plain results out. The results have the shapes that the pipelines of `transformers` give."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bert_recipes.checkpoints.sources import Trained
from bert_recipes.data.inputs import Encoded, encode_texts, in_windows
from bert_recipes.errors import UserError
from bert_recipes.inference.trials import input_names
from bert_recipes.labelled.spans import has_entities, spans

Text = tuple[str, ...]  # One text, or a pair.
TASKS = ("fill-mask", "classify", "tag", "embed")
_TOKENS_A_ROW = 256  # Batches of longer rows have fewer of them.


class Predictor:
    def __init__(
        self,
        trained: Trained,
        task: str | None = None,
        device: str = "cpu",
        batch_size: int = 32,
        longest: int | None = None,
    ) -> None:
        where, own = trained.source.path, trained.head.task
        if trained.tokenizer is None:
            raise UserError(f"{where} has no tokenizer. Name its own with --tokenizer.")
        self.task = task or own
        if self.task not in (own, "embed") or self.task not in TASKS:
            can = f"{own} or embed" if own in TASKS[:3] else "embed"
            raise UserError(f"{where} has no head for --task {self.task}. It can {can}. For more, fine-tune it.")
        limit, trained_at = trained.longest_input, trained.usage.get("max_seq_len") if own != "fill-mask" else None
        if longest and limit and longest > limit:
            raise UserError(f"--max_seq_len is {longest}, but the model's position table ends at {limit}. Lower it.")
        self.longest: int = longest or trained_at or trained.usual_limit
        trained.tokenizer.room(self.longest)
        self.pairs: bool | None = trained.usage.get("pairs") if self.task == "classify" else False
        self.rows_cut, self.device = 0, device
        self._tokenizer, self._model, self._batch_size = trained.tokenizer, trained.model.to(device), batch_size
        self._inputs, self._names = input_names(trained), trained.model.config.id2label
        trained.source.weights.clear()

    def __call__(self, texts: Sequence[Text], top_k: int | None = None, first: int = 1) -> list[Any]:
        """`first` is the number that messages give the first text."""
        for number, text in enumerate(texts, first):
            if self.pairs not in (None, len(text) == 2):
                wanted = "a pair of texts" if self.pairs else "one text, not a pair"
                reason = "the model was trained that way" if self.task == "classify" else f"the task is {self.task}"
                raise UserError(f"Input {number} must be {wanted}, since {reason}.")
        if self.task == "fill-mask":
            return self._fill(texts, top_k or 5, first)
        if self.task == "tag":
            return self._tag([text[0] for text in texts])
        sequences = list(encode_texts(self._tokenizer, texts, self.longest))
        self.rows_cut += sum(sequence.is_cut for sequence in sequences)
        if self.task == "embed":
            return self._run(sequences, lambda states, row: states[: len(row.ids)].mean(0).tolist())
        return self._run(sequences, lambda logits, row: self._classes(logits, top_k))

    def _batches(self, sequences: Sequence[Encoded]) -> Iterator[list[int]]:
        order = sorted(range(len(sequences)), key=lambda number: len(sequences[number].ids))
        while order:
            rows = self._batch_size * _TOKENS_A_ROW // max(len(sequences[order[-1]].ids), _TOKENS_A_ROW)
            yield [order.pop() for _ in range(min(max(rows, 1), len(order)))]

    @torch.inference_mode()
    def _run(self, sequences: Sequence[Encoded], read: Callable[[Tensor, Encoded], Any]) -> list[Any]:
        """Rows of like length share a batch. Results are in the order of `sequences`."""
        results: list[Any] = [None] * len(sequences)
        for numbers in self._batches(sequences):
            rows = [sequences[number] for number in numbers]
            columns: dict[str, tuple[list[Any], int]] = {
                "input_ids": ([row.ids for row in rows], self._tokenizer.pad_id),
                "token_type_ids": ([row.segments for row in rows], 0),
                "attention_mask": ([np.ones_like(row.ids) for row in rows], 0),
            }
            inputs = {
                name: pad_sequence([*map(torch.from_numpy, parts)], True, padding).long().to(self._model.device)
                for name, (parts, padding) in columns.items()
                if name in self._inputs
            }
            outputs = (self._model.base_model if self.task == "embed" else self._model)(**inputs)[0]
            for number, row, output in zip(numbers, rows, outputs, strict=True):
                results[number] = read(output, row)
        return results

    def _classes(self, logits: Tensor, top_k: int | None) -> Any:
        """One label, or a list of them for `top_k` and for multi-label models."""
        problem = self._model.config.problem_type
        is_multi = problem == "multi_label_classification"
        is_number = problem == "regression" or len(logits) == 1
        scores = logits.sigmoid() if is_multi else logits if is_number else logits.softmax(0)
        order = scores.argsort(descending=True, stable=True).tolist()
        ranked = [{"label": self._names[index], "score": float(scores[index])} for index in order]
        if top_k or (is_number and len(ranked) > 1):
            return ranked[:top_k]
        return [entry for entry in ranked if entry["score"] > 0.5] if is_multi else ranked[0]

    def _with_own_masks(self, text: Text) -> str:
        mask = self._tokenizer.pretrained.mask_token
        return text[0].replace("[MASK]", mask).replace("<mask>", mask)

    def masks_in(self, text: Text) -> int:
        return self._with_own_masks(text).count(self._tokenizer.pretrained.mask_token)

    def _fill(self, texts: Sequence[Text], top_k: int, first: int) -> list[Any]:
        """For each text a list of candidates, or with several masks a list of such lists."""
        tokenizer = self._tokenizer
        mask, written = tokenizer.pretrained.mask_token, [[self._with_own_masks(text)] for text in texts]
        sequences = list(encode_texts(tokenizer, written, self.longest))
        for number, (sequence, (text,)) in enumerate(zip(sequences, written, strict=True), first):
            sequence.places = np.flatnonzero(sequence.ids == tokenizer.mask_id).tolist()
            if len(sequence.places) < max(text.count(mask), 1):
                cut = f"Input {number} has a [MASK] beyond {self.longest} tokens. Shorten it."
                raise UserError(cut if mask in text else f"Input {number} has no [MASK]. Add one, or embed it instead.")
        self.rows_cut += sum(sequence.is_cut for sequence in sequences)

        def candidates(logits: Tensor, text: str, which: int) -> list[dict[str, Any]]:
            parts, best = text.split(mask), logits[: tokenizer.size].softmax(0).topk(min(top_k, tokenizer.size))
            before, after = mask.join(parts[: which + 1]), mask.join(parts[which + 1 :])
            words = [tokenizer.pretrained.decode([token]).strip() for token in best.indices.tolist()]
            return [
                {"score": score, "token": token, "token_str": word, "sequence": before + word + after}
                for score, token, word in zip(best.values.tolist(), best.indices.tolist(), words, strict=True)
            ]

        masks = self._run(sequences, lambda logits, row: logits[[*row.places]].cpu())
        filled = [
            [candidates(logits, text, which) for which, logits in enumerate(own)]
            for own, (text,) in zip(masks, written, strict=True)
        ]
        return [own[0] if len(own) == 1 else own for own in filled]

    def _words(self, text: str) -> tuple[list[Encoded], list[tuple[int, int]]]:
        """The sequences, and where each word starts and ends in `text`."""
        (encoding,) = self._tokenizer.pretrained([text], add_special_tokens=False, verbose=False).encodings
        tokens = zip(encoding.word_ids, encoding.ids, encoding.offsets, strict=True)
        pieces, places = [], []
        for _, group in itertools.groupby(tokens, key=lambda token: token[0]):
            _, ids, offsets = zip(*group, strict=True)
            start, end = offsets[0][0], offsets[-1][1]
            if word := text[start:end].lstrip():
                pieces.append(np.array(ids))
                places.append((end - len(word), end))
        return in_windows(self._tokenizer, pieces, self.longest), places

    def _tag(self, texts: Sequence[str]) -> list[Any]:
        """For each text its entities, or if the tags are no entity tags, each word's."""
        words = [self._words(text) for text in texts]
        sequences = [window for windows, _ in words for window in windows]
        best = iter(self._run(sequences, lambda logits, row: logits[[*row.places]].softmax(1).cpu().max(1)))
        results: list[Any] = []
        for text, (windows, places) in zip(texts, words, strict=True):
            own = list(itertools.islice(best, len(windows)))
            tags = [self._names[index] for window in own for index in window.indices.tolist()]
            scores = [score for window in own for score in window.values.tolist()]
            each_word = ((tag, index, index + 1) for index, tag in enumerate(tags))
            results.append([])
            for kind, first, stop in spans(tags) if has_entities([*self._names.values()]) else each_word:
                start, end, score = places[first][0], places[stop - 1][1], float(np.mean(scores[first:stop]))
                entity = {"entity_group": kind, "score": score, "word": text[start:end], "start": start, "end": end}
                results[-1].append(entity)
        return results
