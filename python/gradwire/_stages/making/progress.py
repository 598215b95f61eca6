"""The progress bar of `stage` and `split`."""

from tqdm.auto import tqdm  # type: ignore[import-untyped]

DELAY_SECONDS = 5.0
# A bar appears only between steps, and for a large model even the first is long.
_BYTES_TO_SHOW_AT_ONCE = 1 << 27
# Steps differ too much in length for a rate, or a time that is left.
_LAYOUT = "{desc}: {n}/{total} |{bar:20}| {elapsed}{postfix}"
# With no least interval, every step is shown.
_OPTIONS = {"leave": False, "mininterval": 0, "miniters": 0}


class Progress(tqdm):  # type: ignore[misc]
    """Add to `total` as steps become known, and call `begin` before each."""

    def __init__(self, title: str, weight_bytes: int) -> None:
        delay = 0 if weight_bytes >= _BYTES_TO_SHOW_AT_ONCE else DELAY_SECONDS
        super().__init__(desc=title, total=0, delay=delay, bar_format=_LAYOUT, **_OPTIONS)

    def begin(self, step: str) -> None:
        self.set_postfix_str(step, refresh=False)
        self.update(0)
        self.n += 1
