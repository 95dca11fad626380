# ModernBERT-base's architecture, from scratch with your tokenizer, on MosaicBERT's data budget.
extends: mosaic-bert-base.yaml
run_name: modernbert-base

model:
  name: hf_bert
  model_type: modernbert
  model_config:
    num_hidden_layers: 22
    intermediate_size: 1152
    hidden_dropout_prob: # It has its own: mlp_dropout, embedding_dropout and attention_dropout.
    attention_probs_dropout_prob:

optimizer:
  decay_biases_and_norms: false
scheduler:
  name: warmup_stable_decay
  t_decay: 0.2dur
