"""Files and hub data sets to documents. None of it imports torch."""
