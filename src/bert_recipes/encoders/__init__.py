"""The `Encoder` interface between training and models, its two implementations, and the loading of trained models."""
