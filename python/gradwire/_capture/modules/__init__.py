"""Which module made each op and each node.

While a record is open, a `ModuleTrace` follows the model's calls and marks each new node. `origins`
reads those marks for `module_of`. `annotating` writes them into a message's notes, and puts them on
the nodes that a load makes. `settings` and `observations` keep the further facts that `describe`
shows.
"""
