"""From a live graph to an op record, by the recorder or the lifter, with the module of each op."""
