# Fits only the output layer, to a frozen encoder's states. It takes a tenth of the time of fine-tuning.
#   bert-recipes train frozen-classification load_path=MODEL train_file=train.csv eval_file=dev.csv
extends: classification.yaml
run_name: frozen-classification

task:
  name: frozen_classification
  fitted_rows: 10000

# The fit comes before the first step. The run then scores and saves it.
max_duration: 1ba
optimizer:
  name: decoupled_adamw
  lr: 1.0e-9
  weight_decay: 0.0
