# MosaicBERT-base as published: 70,000 steps of 4,096 sequences of 128 tokens.
# docs/keys.md lists every key.
run_name: mosaic-bert-base

data_local: ./my-copy-c4 # Made by convert_dataset.py. With data_remote, this is the cache.
data_remote:
max_seq_len: 128
tokenizer_name: # Unset: the checkpoint's, else the corpus's, else bert-base-uncased.
mlm_probability: 0.3 # Evaluation always masks 15%.

model:
  name: mosaic_bert
  model_config:
    num_hidden_layers: 12
    hidden_size: 768
    num_attention_heads: 12
    intermediate_size: 3072
    hidden_dropout_prob: 0.1
    attention_probs_dropout_prob: 0.0

train_loader:
  dataset:
    split: train
eval_loader:
  dataset:
    split: val

max_duration: 286720000sp
global_train_batch_size: 4096
device_train_microbatch_size: auto
precision: auto
seed: 17

optimizer:
  name: decoupled_adamw
  lr: 5.0e-4
  betas: [0.9, 0.98]
  eps: 1.0e-6
  weight_decay: 1.0e-5 # A step at the peak rate. In torch.optim.AdamW's terms this is 0.02.
scheduler:
  name: linear_decay_with_warmup
  t_warmup: 0.06dur
  alpha_f: 0.02

eval_interval: 2000ba
console_log_interval: 10ba
save_folder: runs/{run_name}
save_interval: 1000ba
save_num_checkpoints_to_keep: 2
