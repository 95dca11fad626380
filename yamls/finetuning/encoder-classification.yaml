# `classification`, for a model from the encoder recipes. Muon leaves large weights, which that recipe hardly moves.
# The rate was chosen at 4 x 128. At larger sizes it is extrapolated.
extends: classification.yaml
run_name: encoder-classification

optimizer:
  name: muon
  lr: 2.0e-3
  lr_width: 128
  embedding_lr_scale: 4
  vector_lr_scale: 4
