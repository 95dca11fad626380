# The laptop recipe with Muon, no dropout, and larger initial weights. See docs/performance.md.
extends: mosaic-bert-small.yaml
run_name: mosaic-bert-small-fast

model:
  model_config:
    hidden_dropout_prob: 0.0 # For a few passes over the data. Put it back for many.
    initializer_range: 0.055 # About 0.9 / sqrt(hidden_size)

optimizer:
  name: muon
  lr: 4.0e-3
