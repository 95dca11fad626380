# MosaicBERT-base on Wikipedia and books, three to one as in BERT's corpus.
# Convert each with the same tokenizer, into DATA_LOCAL/wikipedia and DATA_LOCAL/books.
extends: mosaic-bert-base.yaml
run_name: mosaic-bert-wiki-books

data_local: ./my-corpora

train_loader:
  dataset:
    streams:
      wikipedia: {local: "${data_local}/wikipedia", proportion: 0.75}
      books: {local: "${data_local}/books", proportion: 0.25}
eval_loader:
  dataset:
    streams:
      wikipedia: {local: "${data_local}/wikipedia"}
      books: {local: "${data_local}/books"}
