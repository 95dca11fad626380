# A cross-encoder that scores a query with a document. It takes the data of `embedding`, and rows with a label.
#   bert-recipes train reranking load_path=MODEL train_file=pairs.jsonl eval_file=BEIR_FOLDER
extends: classification.yaml
run_name: reranking

task:
  name: reranking
  first_stage: bm25
  depth: 30

global_train_batch_size: 16 # Each is a query with its positive and its negatives.
