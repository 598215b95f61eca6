"""What the C replay loop needs from Python: the ops that it may run, and their checks."""
