"""Connects to object stores, waits out their outages, and keeps two writers from sharing a folder."""
