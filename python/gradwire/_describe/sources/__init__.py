"""Reads each kind of source into a Network.

A reader adds values, ops and module calls in the order of execution, and leaves totals to
`analysis`. A message is untrusted, so only its metadata is read, and none of its ops is run.

- `record`: a `gradwire.record`, which saw every op and module call.
- `step`: a record that was loaded or replayed, or that lies in a message.
- `example`: a model and arguments for it, by recording a call.
- `nodes`: live tensors, by way of their autograd graph.
- `stage`: a stage's program, live or in a message.
- `message`: a file or bytes, which may hold a graph, stages or only values.
- `live` and `arguments`: shared helpers, for real tensors and for an op's arguments.
"""
