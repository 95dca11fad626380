"""Object stores: reaching them, waiting out their outages, and keeping two writers apart."""
