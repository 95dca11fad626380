"""What `embedding` and `reranking` share: examples from pairs or from documents, mined negatives, and rankings."""
