"""`bert-recipes adapt`: a trained model with another vocabulary, more positions or fewer layers."""
