# Trains a small student on the labelled rows, and on text that a fine-tuned teacher labels for it.
#   bert-recipes train distilled-classification load_path=STUDENT task.teacher=RUN task.unlabelled=my-text train_file=train.csv
extends: classification.yaml
run_name: distilled-classification

task:
  name: distilled_classification
  teacher: # A model that is fine-tuned on the same labels. It may have any architecture and tokenizer.
  unlabelled: # Files or folders of raw text.
  unlabelled_rows: 20000
