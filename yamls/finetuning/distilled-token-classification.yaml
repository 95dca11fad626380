# `distilled-classification` for a tagger.
extends: token-classification.yaml
run_name: distilled-token-classification

task:
  name: distilled_token_classification
  teacher:
  unlabelled:
  unlabelled_rows: 20000
