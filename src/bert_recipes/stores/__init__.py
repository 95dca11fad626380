"""Reaches folders on a disk or in an object store, waits out outages, and keeps two writers from sharing a folder."""
