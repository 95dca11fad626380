# A recipe in the original's style, with each of the keys and spellings that today's stack lacks.
data_local: ./my-copy-c4
data_remote:
max_seq_len: 128
tokenizer_name: bert-base-uncased
mlm_probability: 0.3
run_name: original

model:
  name: mosaic_bert
  use_pretrained: false
  pretrained_model_name: ${tokenizer_name}
  tokenizer_name: ${tokenizer_name}
  pretrained_checkpoint:
  model_config:
    hidden_size: 24
    intermediate_size: 32
    num_hidden_layers: 1
    attention_probs_dropout_prob: 0.0
    max_position_embedding: 512
    alibi_starting_size: 512

train_loader:
  name: text
  dataset:
    local: ${data_local}
    remote: ${data_remote}
    split: train_small
    tokenizer_name: ${tokenizer_name}
    max_seq_len: ${max_seq_len}
    mlm_probability: ${mlm_probability}
    shuffle: true
    shuffle_seed: 9176
    predownload: 1000
    num_canonical_nodes: 8
    samples_per_epoch: 16
    keep_raw: true
    eos_token_id: 102
  drop_last: true
  num_workers: 1
  pin_memory: true
  prefetch_factor: 2
  persistent_workers: true
  timeout: 0

eval_loader:
  name: text
  dataset:
    local: ${data_local}
    remote: ${data_remote}
    split: val
    tokenizer_name: ${tokenizer_name}
    max_seq_len: ${max_seq_len}
    mlm_probability: 0.15
    shuffle: false
  drop_last: false
  num_workers: 1

scheduler: {name: linear_decay_with_warmup, t_warmup: 0.06dur, alpha_f: 0.02}
optimizer: {name: decoupled_adamw, lr: 5.0e-4, betas: [0.9, 0.98], eps: 1.0e-06, weight_decay: 1.0e-5}
algorithms:
  fused_layernorm: {}
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}
callbacks:
  speed_monitor: {window_size: 1}
  lr_monitor: {}
  memory_monitor: {}
  runtime_estimator: {}
  optimizer_monitor: {}
  health_checker: {}

max_duration: 48sp
eval_interval: 2000ba
global_train_batch_size: 4
train_subset_num_batches: -1
eval_subset_num_batches: 1
seed: 17
device_eval_batch_size: 128
device_train_microbatch_size: 128
precision: bf16
progress_bar: false
log_to_console: true
console_log_interval: 1ba
python_log_level: WARNING
save_folder: ./{run_name}/ckpt
save_interval: 3500ba
save_num_checkpoints_to_keep: 1
save_overwrite: false
load_path:
load_weights_only: false
