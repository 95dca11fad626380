# Fine-tunes an encoder-decoder, such as T5 or BART, on a column of texts and a column of summaries.
#   bert-recipes train summarization load_path=google-t5/t5-small train_file=train.jsonl eval_file=dev.jsonl
extends: classification.yaml
run_name: summarization

task:
  name: summarization
  max_summary_len: 128
max_seq_len: 512

max_duration: 3ep
global_train_batch_size: 16
optimizer:
  name: decoupled_adamw
  lr: 3.0e-4 # For T5. BART needs a tenth of it.
algorithms:
  gradient_clipping: {clipping_threshold: 1.0}
