"""Arguments in, messages out. Torch is imported only once a command needs it."""
