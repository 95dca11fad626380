"""Every command, as a function. Each imports what it needs when it is called, so `import bert_recipes` is instant."""
