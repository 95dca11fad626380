# For a laptop and some megabytes of text.
extends: mosaic-bert-base.yaml
run_name: mosaic-bert-small

data_local: ./my-corpus

model:
  model_config:
    num_hidden_layers: 4
    hidden_size: 256
    num_attention_heads: 4
    intermediate_size: 1024

max_duration: 3000ba
global_train_batch_size: 32

optimizer:
  lr: 1.0e-3
  weight_decay: 2.0e-5

eval_interval: 250ba
eval_subset_num_batches: 100
save_interval: 250ba
