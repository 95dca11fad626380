"""`task: embedding`: a vector for each text, such that a query lies nearest to its positive."""
