"""The progress bar of `stage` and `split`."""

import contextlib
from collections.abc import Iterator

from tqdm.auto import tqdm  # type: ignore[import-untyped]

DELAY_SECONDS = 5.0
# A bar appears only between steps, and for a large model even the first is long.
_BYTES_TO_SHOW_AT_ONCE = 1 << 27


class Progress:
    def __init__(self, title: str, weight_bytes: int) -> None:
        delay = 0 if weight_bytes >= _BYTES_TO_SHOW_AT_ONCE else DELAY_SECONDS
        # Steps differ too much in length for a rate, or a time that is left.
        layout = "{desc}: {n}/{total} |{bar:20}| {elapsed}{postfix}"
        self._bar = tqdm(
            desc=title,
            total=1,
            delay=delay,
            leave=False,
            miniters=0,
            mininterval=0,
            bar_format=layout,
        )
        self._expected = 0

    def expect(self, steps: int) -> None:
        self._expected += steps
        self._bar.total = self._expected

    @contextlib.contextmanager
    def step(self, what: str) -> Iterator[None]:
        self._bar.set_postfix_str(what, refresh=False)
        self._bar.update(0)
        yield
        self._bar.n += 1

    def close(self) -> None:
        self._bar.close()
