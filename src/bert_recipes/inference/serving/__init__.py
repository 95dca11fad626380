"""The HTTP server: `server.py` has the routes, and each protocol and the queue have a file."""
