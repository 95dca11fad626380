# The recommended encoder at 4 x 128, for minutes on a laptop.
extends: encoder-base.yaml
run_name: encoder-tiny

causal_until: 0.25dur
sampled_softmax_until: 0.9dur # At this size, scoring all tokens would take a third of the run.
cooccurrence_embeddings: true
mlm_probability: 0.45
final_mlm_probability: 0.2

model:
  model_config:
    num_hidden_layers: 4
    hidden_size: 128
    num_attention_heads: 2
    intermediate_size: 256
    initializer_range: 0.035

max_duration: 1700ba
global_train_batch_size: 32

optimizer:
  lr: 6.0e-3
  embedding_lr_scale: 2 # A higher rate would drown the counted vectors in noise.
  momentum: 0.9
  weight_decay: 1.0e-5
scheduler:
  t_warmup: 0.02dur
  t_decay: 0.7dur
algorithms:
  gradient_clipping:

eval_interval: 0.25dur
eval_subset_num_batches: 50
save_interval: 250ba
