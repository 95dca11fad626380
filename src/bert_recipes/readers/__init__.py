"""Reads documents from files and hub data sets. It does not import torch."""
