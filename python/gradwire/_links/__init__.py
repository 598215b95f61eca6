"""Links, which carry cuts and their gradients between two peers that each run their own loop.

A frame's body is an ordinary message (`bodies`), whose tensors get an autograd node that leads back
to their sender (`cuts`). A `Link` (`link`) lasts as long as its connection, and sorts what arrives
into `mailboxes`. `listener` has `listen` and `connect`.
"""
