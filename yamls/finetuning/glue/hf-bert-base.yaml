# The same, for Google's BERT-base.
extends: mosaic-bert-base.yaml
base_run_name: hf-bert-base-glue
load_path: google-bert/bert-base-uncased
