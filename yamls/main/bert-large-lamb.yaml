# The first phase of NVIDIA's BERT-large with LAMB, without the next-sentence loss. It has never been run at this size.
extends: hf-bert-base.yaml
run_name: bert-large-lamb

model:
  sparse_head: true
  model_config:
    num_hidden_layers: 24
    hidden_size: 1024
    num_attention_heads: 16
    intermediate_size: 4096

max_duration: 7038ba
global_train_batch_size: 65536

optimizer:
  name: lamb
  lr: 6.0e-3
  betas: [0.9, 0.999]
  weight_decay: 0.01
scheduler:
  name: polynomial_with_warmup
  power: 0.5
  decay_from_start: true
  t_warmup: 0.2843dur
  alpha_f: 0.0

global_eval_batch_size: 4096
eval_interval: 200ba
console_log_interval: 1ba
save_interval: 50ba
