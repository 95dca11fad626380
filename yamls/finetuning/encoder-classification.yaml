# `classification` with Muon at a fixed rate, which suits 4 x 128. `classification` picks Muon by itself where it suits.
extends: classification.yaml
run_name: encoder-classification

optimizer:
  name: muon
  lr: 2.0e-3
  lr_width: 128
  embedding_lr_scale: 4
  vector_lr_scale: 4
