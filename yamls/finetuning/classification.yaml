# Classes, several labels or a number, for a text or a pair of texts. docs/keys.md lists every key.
#   composer main.py yamls/finetuning/classification.yaml load_path=CKPT train_file=train.csv eval_file=dev.csv
task: classification
run_name: classification

load_path: # A checkpoint, a run's folder, a model folder or a hub id. It gives the architecture and the tokenizer.
train_file:
eval_file: # Unset: a tenth of the training rows is held out.
max_seq_len: 256

model:
  compile: false # It would take longer than most fine-tuning runs.

# A key that is `auto` follows the source and the data. The run prints its choices, and docs/finetuning.md has the rules.
class_weights: auto
max_duration: auto
global_train_batch_size: 32
global_eval_batch_size: 256

optimizer:
  name: auto
  lr: auto
  betas: [0.9, 0.98]
  eps: 1.0e-6
  weight_decay: 3.0e-6
scheduler:
  name: linear_decay_with_warmup
  t_warmup: 0.06dur
  alpha_f: 0.0

eval_interval: auto
callbacks:
  early_stopper: auto
console_log_interval: 20ba
save_folder: runs/{run_name}
save_interval: 500ba
save_num_checkpoints_to_keep: 1
