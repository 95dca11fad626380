"""Files at http:// and https:// addresses."""

from pathlib import Path


def download_url(url: str, copy: Path) -> None:
    """Raises `FileNotFoundError` if nothing is there. Like Composer's own loader, it follows a `.symlink` file."""
    from composer.utils import get_file  # It takes seconds to import.

    get_file(url, str(copy), progress_bar=False)
