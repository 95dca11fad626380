# The recommended encoder, at base size. It is a ModernBERT, and exports as that class of transformers.
# docs/model.md explains its options. They were chosen at 4 x 128 and 4 x 256, and are extrapolated to this size.
run_name: encoder-base

data_local: ./my-corpus # Made by `bert-recipes convert`.
max_seq_len: 128

causal_until: 0.15dur # The first steps predict the next token, which makes every token a target.
mlm_probability: 0.3
unigram_bias: true

model:
  name: mosaic_bert
  model_config:
    num_hidden_layers: 12
    hidden_size: 768
    num_attention_heads: 12
    intermediate_size: 3072
    initializer_range: 0.02 # About 0.57 / sqrt(hidden_size)
    hidden_dropout_prob: 0.0 # For over ten passes over the corpus, set 0.1.
    layer_norm_eps: 1.0e-5
    pre_norm: true
    use_bias: false
    type_vocab_size: 0
    alibi_slopes: []
    layer_windows: [0, 4, 4] # Every third layer sees the whole sequence, and the others 4 tokens to each side.
    rope_theta: 10000
    local_rope_theta: 100
    classifier_pooling: mean
    classifier_transform: true

max_duration: 25000ba
global_train_batch_size: 4096 # On eight GPUs, fewer would leave each waiting for its host.

optimizer:
  name: muon
  lr: 5.0e-3
  lr_width: 128 # The rate is for this hidden_size, and falls as the root of any larger one.
  embedding_lr_scale: 1
  vector_lr_scale: 4
  decay_biases_and_norms: false
  weight_decay: 1.0e-4
scheduler:
  name: warmup_stable_decay
  t_warmup: 0.05dur
  t_decay: 0.5dur
  alpha_f: 0.02
algorithms:
  gradient_clipping: {clipping_threshold: 1.0}

eval_interval: 500ba
eval_subset_num_batches: 20
save_folder: runs/{run_name}
save_interval: 250ba
save_num_checkpoints_to_keep: 2
