"""The `Encoder` class for each `model.name`."""

from bert_recipes.encoders.huggingface import HuggingFaceEncoder
from bert_recipes.encoders.interface import Encoder
from bert_recipes.encoders.mosaic import MosaicEncoder

ENCODERS: dict[str, type[Encoder]] = {MosaicEncoder.kind: MosaicEncoder, HuggingFaceEncoder.kind: HuggingFaceEncoder}
