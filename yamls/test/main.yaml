# A few steps of a tiny MosaicBERT, to see that a corpus and a machine work.
extends: ../main/mosaic-bert-base.yaml
run_name: test

model:
  compile: false # It would take longer than the training.
  model_config:
    num_hidden_layers: 2
    hidden_size: 32
    num_attention_heads: 2
    intermediate_size: 64

max_duration: 10ba
global_train_batch_size: 8

optimizer:
  lr: 3.0e-3

eval_interval: 5ba
eval_subset_num_batches: 4
console_log_interval: 1ba
save_interval: 5ba
