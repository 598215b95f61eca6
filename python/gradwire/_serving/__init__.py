"""`serve` and `Remote`."""
