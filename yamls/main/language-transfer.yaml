# Trains a model that `bert-recipes adapt` has moved to your vocabulary: pass load_path=FOLDER.
run_name: language-transfer

data_local: ./my-corpus # Made by `bert-recipes convert --tokenizer FOLDER`.
load_mode: weights
mlm_probability: 0.3

model:
  name: auto # The kind of model that load_path holds.

# The embeddings and the head settle first, while the blocks keep what they know.
freeze:
  patterns: ["*layer*.[0-9]*"]
  until: 0.2dur

max_duration: 10000ba
global_train_batch_size: 256

optimizer:
  lr: 2.0e-4 # For a base-size model that AdamW has trained.
  embedding_lr_scale: 10
  weight_decay: 2.0e-6
  decay_biases_and_norms: false
algorithms:
  gradient_clipping: {clipping_threshold: 1.0}

eval_interval: 0.1dur
eval_subset_num_batches: 50
save_interval: 15m
save_num_checkpoints_to_keep: 2
