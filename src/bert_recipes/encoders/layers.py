"""Tells from a parameter's name which block it is in, for any architecture."""

import re

# `encoder.layer.3.` in BERT and its kin, `transformer.layer.3.` in DistilBERT, and `layers.3.` in ModernBERT.
_BLOCK = re.compile(r"(?:^|\.)layers?\.(\d+)\.")


def block_of(name: str) -> int | None:
    """Returns the block's number from 0, or None outside the blocks. ALBERT's one shared block has none."""
    found = _BLOCK.search(name)
    return int(found[1]) if found else None


def in_block(name: str, number: int) -> str:
    """Returns the name that a block's parameter has in another block."""
    found = _BLOCK.search(name)
    assert found
    return f"{name[: found.start(1)]}{number}{name[found.end(1) :]}"
