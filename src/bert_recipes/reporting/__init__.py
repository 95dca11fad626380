"""Turns the logs of runs into an HTML page or a picture. It does not import torch."""
