"""Turns a module into stages. `build` directs the steps."""
