# A vector for each text, from pairs or triplets with the columns query, positive and negative.
#   bert-recipes train embedding load_path=MODEL train_file=pairs.jsonl eval_file=BEIR_FOLDER
extends: classification.yaml
run_name: embedding

task:
  name: embedding
  scale: 20

global_train_batch_size: 128 # Every other row is a negative. A larger batch takes no more memory.
