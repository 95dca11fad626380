# MosaicBERT at BERT-large's size, with the base recipe's data and duration and a lower learning rate.
extends: mosaic-bert-base.yaml
run_name: mosaic-bert-large

model:
  model_config:
    num_hidden_layers: 24
    hidden_size: 1024
    num_attention_heads: 16
    intermediate_size: 4096

optimizer:
  lr: 2.0e-4
