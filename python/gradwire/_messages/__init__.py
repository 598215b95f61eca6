"""Encodes objects as messages, decodes them, and returns gradients to the sender.

`encoding` walks the object into the extension's encoder, has `_capture` add the graph if there is
one, and seals the message. `decoding` reads the tensors, binds them, and then either replays the
graph or puts stand-in leaves under a cut. `sparse` assembles its sparse tensors, and `tf32_trials`
helps it to judge a replay that differs. `public` and `parcel` are the public API.
`store` reads rows of a file's tensors without decoding its messages.

A message with differentiable tensors has a random id. Its sender keeps a receipt under that id
(`receipts`), with the edge of each tensor. On the reader, `collectors` gathers what reaches the
loaded leaves. `replies` turns that into a message, and at the sender into a backward pass.

`_capture` is imported only when a graph or a hook needs it, so that plain tensors do not pay for
it.
"""
