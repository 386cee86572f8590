"""The library page: a loopback HTTP server and its static front end."""
