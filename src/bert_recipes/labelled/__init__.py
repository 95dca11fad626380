"""Labelled data: files and hub data sets to rows, rows to examples, and examples to numbered targets. No torch."""
