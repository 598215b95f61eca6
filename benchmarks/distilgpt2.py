"""DistilGPT-2 cut after its third block, and the text of Python's own manual to feed it."""

from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import gradwire as gw

NAME = "distilbert/distilgpt2"
CUT = 3


def token_rows(length: int) -> Tensor:
    """The text in order, as rows of `length` tokens."""
    import transformers

    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokens = torch.tensor(tokenizer(text[:100_000], verbose=False).input_ids)
    return tokens[: len(tokens) // length * length].view(-1, length)


class CutModel(nn.Module):
    """Without dropout, so that runs differ only by their codecs. The tied embedding is frozen."""

    def __init__(self) -> None:
        import transformers

        super().__init__()
        self.whole = transformers.AutoModelForCausalLM.from_pretrained(NAME).eval()
        self.whole.transformer.wte.requires_grad_(False)

    def front(self, tokens: Tensor) -> Tensor:
        body = self.whole.transformer
        hidden = body.wte(tokens) + body.wpe.weight[: tokens.shape[1]]
        for block in body.h[:CUT]:
            hidden = block(hidden)
        return hidden

    def loss(self, hidden: Tensor, tokens: Tensor) -> Tensor:
        body = self.whole.transformer
        for block in body.h[CUT:]:
            hidden = block(hidden)
        logits = self.whole.lm_head(body.ln_f(hidden[:, :-1]))
        return nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())

    def backpropagate(self, tokens: Tensor, there: str | None, back: str | None) -> Tensor:
        """Crosses the cut as messages with these codecs, and returns the gradient that came
        home."""
        sent = self.front(tokens)
        sent.retain_grad()
        received = gw.loads(gw.dumps(sent, graph=False, codec=there))
        self.loss(received, tokens).backward()
        gw.backward(sent, gw.dumps_grads(received, codec=back))
        return sent.grad
