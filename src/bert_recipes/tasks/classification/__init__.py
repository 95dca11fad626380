"""`task: classification`: a class, several classes or a number for each text or pair of texts."""
