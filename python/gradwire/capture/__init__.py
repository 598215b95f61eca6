"""The two routes from a live graph to an op record: the recorder and the lifter."""
