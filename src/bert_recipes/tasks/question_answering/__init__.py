"""`task: question_answering`: the span of a context that answers a question, or no span at all."""
