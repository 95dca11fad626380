"""Distils a fine-tuned classifier or tagger into any student, on unlabelled text and the labelled rows."""
