"""`Remote`: a module that stands for one on a server.

From the top: `remote` is the public class. `mirror` gives it the served module's tree, with remote
tensors for parameters, and `modes` keeps what `train()` and `eval()` have asked for. `calls` is the
autograd node of a call, which takes those parameters as inputs, so that freezing, accumulation and
hooks are PyTorch's own. `optimizers` follows the step of an optimizer that holds them.

All of these talk to a `ServerProxy` (`proxy`), which has the queue of ops and lasts as long as the
Remote or any of its tensors. It has one `ClientSession` (`session`) at a time, and that has one
connection at a time. A lost connection is the session's business, and nothing above it sees one. A
lost session is the proxy's: it starts another, and what depended on the old one fails when used.
"""
