# The second phase, at 512 tokens: pass load_path=CHECKPOINT. Architecture and tokenizer come from the checkpoint.
# It has a tenth of the first phase's steps, with as many tokens in each. These values follow the BERT paper's
# proportions, and have not been tuned at base size.
extends: mosaic-bert-base.yaml
run_name: mosaic-bert-base-512

load_mode: new_phase
max_seq_len: 512
max_duration: 7168000sp
global_train_batch_size: 1024

optimizer:
  lr: 2.0e-4

eval_interval: 1000ba
save_interval: 500ba
