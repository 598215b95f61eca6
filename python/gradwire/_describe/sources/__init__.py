"""Each kind of thing that can be described, read into a Network."""
