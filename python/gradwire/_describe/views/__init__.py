"""The ways to show a Network. Names in it may come from a file, and must stay text."""
