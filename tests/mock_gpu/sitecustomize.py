"""With this folder on PYTHONPATH and WAIVE_VALUES set, every process of a command runs with the mock's waivers."""

import os

if os.environ.get("WAIVE_VALUES"):
    from waivers import waive_values

    waive_values()
