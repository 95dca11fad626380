# The second phase of any encoder recipe, at 512 tokens: pass load_path=RUN.
# The duration and the batch suit encoder-base: a tenth of its steps, with as many tokens in each.
extends: encoder-base.yaml
run_name: encoder-512

load_mode: new_phase
max_seq_len: 512
causal_until:

model:
  model_config: # All of it comes from the checkpoint.

max_duration: 2500ba
global_train_batch_size: 1024

optimizer:
  lr: 1.5e-3
scheduler:
  t_decay: 0.9dur

eval_interval: 0.25dur
eval_subset_num_batches: 50
save_interval: 250ba
