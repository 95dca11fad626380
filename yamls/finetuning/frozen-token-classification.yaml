# `frozen-classification` for a tagger.
extends: frozen-classification.yaml
run_name: frozen-token-classification

task:
  name: frozen_token_classification
  fitted_rows: 10000
