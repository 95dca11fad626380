# The recommended encoder at 6 x 384, for an hour or so on one GPU. Its settings are extrapolated from smaller sizes.
extends: encoder-base.yaml
run_name: encoder-small

model:
  model_config:
    num_hidden_layers: 6
    hidden_size: 384
    num_attention_heads: 6
    intermediate_size: 1536
    initializer_range: 0.03

max_duration: 20000ba
global_train_batch_size: 256

eval_interval: 1000ba
eval_subset_num_batches: 50
save_interval: 1000ba
