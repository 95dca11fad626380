# The recommended encoder at 24 x 1024. Its settings are extrapolated from small sizes.
extends: encoder-base.yaml
run_name: encoder-large

model:
  model_config:
    num_hidden_layers: 24
    hidden_size: 1024
    num_attention_heads: 16
    intermediate_size: 4096
    initializer_range: 0.018

max_duration: 50000ba
global_train_batch_size: 4096
