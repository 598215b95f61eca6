"""`Remote`: a module that stands for one on a server.

`remote` is the public class. `mirror` gives it the served module's tree, with remote tensors for
parameters, and `modes` keeps what `train()` and `eval()` have asked for. `calls` is the autograd
node of a call, which takes those parameters as inputs, so that freezing, accumulation and hooks are
PyTorch's own. `output_hooks` and `unused_arguments` deal with what that one node hides. `steps`
makes a server's own optimizer step, at `Remote.step` or when `optimizers` sees the client's do so.
`coupled_updates` finds the optimizers that such a server cannot follow.

All of these talk to a `ServerProxy` (`proxy`), which lasts as long as the Remote or any of its
tensors. It has one session at a time, and that has one connection at a time. Nothing above the
session sees a lost connection. After a lost session the proxy starts another, and what depended on
the old one fails when it is used.
"""
