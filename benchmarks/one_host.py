"""A tensor to another process of the same host and back, beside bare copies."""

from functools import partial

import torch

import gradwire as gw
from benchmarks.harness import best_times, print_times
from benchmarks.servers import Ready, running

BASELINE = "two copies into reused shared memory"


def echo(ready: Ready) -> None:
    with gw.listen(timeout=600) as listener:
        ready(listener.address)
        link = listener.accept()
    while True:
        link.send(link.recv())


def there_and_back(link: gw.Link, tensor: torch.Tensor) -> None:
    link.send(tensor)
    link.recv()


def main(size: int = 16 << 20, rounds: int = 40) -> None:
    tensor = torch.randn(size // 4)
    there, back = (torch.zeros_like(tensor).share_memory_() for _ in range(2))
    ways = {"Link": True, "Link over TCP": False}
    with running(dict.fromkeys(ways, echo)) as servers:
        contenders = {BASELINE: lambda: back.copy_(there.copy_(tensor))}
        for name, shared_memory in ways.items():
            link = gw.connect(servers[name].address, shared_memory=shared_memory)
            contenders[name] = partial(there_and_back, link, tensor)
        times = best_times(contenders, rounds=rounds, calls=3)
    print_times(f"{size >> 20} MiB there and back", times, baseline=BASELINE)


if __name__ == "__main__":
    main()
