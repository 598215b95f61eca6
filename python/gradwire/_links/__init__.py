"""Split training: links that carry cuts and their gradients, and modules served over them.

A connection carries frames (`protocol`) over a socket or a process group (`transport`). A frame's
body is an ordinary message (`bodies`), whose tensors get an autograd node that leads back to their
sender (`history`). Two things stand on that.

A `Link` (`links`) joins two peers that each run their own loop. It lasts as long as its connection.

A `Remote` (`client`) stands for a module that `serve` (`server`) runs. The two share a session,
which outlives any one connection and in which each request takes effect once. The Remote's
parameters are remote tensors (`tensors`): autograd and the optimizer run in the client as they
always do, and the ops that they issue on those tensors are queued, and replayed by the server.
`spawn` (`spawning`) makes both, with the server in a child process (`children`).
"""
