"""Reaches folders on a disk or in an object store, waits out outages, and keeps two writers from sharing a folder."""


def is_remote(address: str) -> bool:
    """Returns whether `address` is a URL, such as `s3://bucket/run`, and not a path on this machine."""
    return "://" in address
