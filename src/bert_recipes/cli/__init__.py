"""The command line. Each command parses its arguments, calls its function of `bert_recipes`, and prints the result."""
