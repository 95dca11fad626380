# The recommended encoder at 4 x 128, for minutes on a laptop.
extends: encoder-base.yaml
run_name: encoder-tiny

causal_until: 0.3dur

model:
  model_config:
    num_hidden_layers: 4
    hidden_size: 128
    num_attention_heads: 4
    intermediate_size: 512
    initializer_range: 0.05

max_duration: 1000ba
global_train_batch_size: 32

optimizer:
  lr: 8.0e-3
  momentum: 0.85
  weight_decay: 1.0e-5
algorithms:
  gradient_clipping:

eval_interval: 0.25dur
eval_subset_num_batches: 50
save_interval: 250ba
