"""From a live autograd graph to an op record.

There are two ways. The `recorder` watches a forward pass and logs its ops. The `lifter` needs no
warning: it reads the backward graph that is there. Both end in one walk of the real graph, in which
nodes that a log explains are replayed and the others are lifted. `modules` adds which module made
each.

`hooks` finds the hooks that would be left behind, and `node_table` knows torch's native nodes.
"""
