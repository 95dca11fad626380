# The second phase of NVIDIA's BERT-large with LAMB: pass load_path=runs/bert-large-lamb.
extends: bert-large-lamb.yaml
run_name: bert-large-lamb-512

load_mode: new_phase
max_seq_len: 512
max_duration: 1563ba
global_train_batch_size: 32768

optimizer:
  lr: 4.0e-3
scheduler:
  t_warmup: 0.128dur

eval_interval: 100ba
save_interval: 20ba
