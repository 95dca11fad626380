"""`clean`: each step is a file, and `clean.py` runs them in stages."""
