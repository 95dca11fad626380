# MosaicBERT-base with what helped a small model most: Muon, no dropout, and larger initial weights.
# These values are EXTRAPOLATED from 2 layers x 128 (docs/performance.md), and have never been run at this size.
# A second phase needs optimizer.name=muon too.
extends: mosaic-bert-base.yaml
run_name: mosaic-bert-base-fast

model:
  model_config:
    hidden_dropout_prob: 0.0 # For about one pass over the data. Put it back for many passes.
    initializer_range: 0.03 # About 0.9 / sqrt(hidden_size)

optimizer:
  name: muon
  lr: 1.0e-3
  weight_decay: 2.0e-5
