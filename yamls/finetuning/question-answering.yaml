# The span of a context that answers a question, from SQuAD's JSON or the hub's flat form.
#   bert-recipes train question-answering load_path=MODEL train_file=train.json eval_file=dev.json
extends: classification.yaml
run_name: question-answering

task:
  name: question_answering
  overlap: 128 # The tokens that neighbouring windows of a long context share.
max_seq_len: 384

global_train_batch_size: 16
