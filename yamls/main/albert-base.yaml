# ALBERT-base's architecture, from scratch with your tokenizer, on MosaicBERT's schedule.
# The objective is masked-LM alone: there is no sentence-order loss.
extends: hf-bert-base.yaml
run_name: albert-base

model:
  model_type: albert
  sparse_head: true
  model_config:
    embedding_size: 128
    hidden_dropout_prob: 0.0
    attention_probs_dropout_prob: 0.0
