"""Reads labelled data from files and hub data sets, and numbers its labels. It does not import torch."""
