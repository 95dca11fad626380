"""Using a trained model: export, prediction and serving."""
