"""What a message holds, read from its metadata and put in words. This needs no torch."""
