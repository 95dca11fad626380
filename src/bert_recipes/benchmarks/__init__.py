"""Speed measurements."""

MODELS = ("mosaic_bert", "stock_bert", "modernbert", "encoder")  # Those of the step benchmark.
