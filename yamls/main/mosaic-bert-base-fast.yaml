extends: mosaic-bert-base.yaml
run_name: mosaic-bert-base-fast
model:
  model_config:
    hidden_dropout_prob: 0.0
optimizer:
  name: muon
