"""Shows an example as the model gets it, so that a file that was misread or a wrong tokenizer shows at once."""

from collections.abc import Sequence

from bert_recipes.console import say
from bert_recipes.tokenization.tokenizer import Ids, Tokenizer

_TOKENS_SHOWN = 60


def show_first(tokenizer: Tokenizer, ids: Ids | Sequence[int], answer: str = "") -> None:
    text = tokenizer.pretrained.decode([*map(int, ids[:_TOKENS_SHOWN])], clean_up_tokenization_spaces=False)
    more = " ..." if len(ids) > _TOKENS_SHOWN else ""
    say(f"first example: {text!r}{more}" + (f" -> {answer}" if answer else ""))
