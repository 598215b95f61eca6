"""What a frame means, and the rules of a session. Nothing here reads, writes or waits."""
