import pytest

from support.workers import WorkerProcess


@pytest.fixture(scope="module")
def worker():
    with WorkerProcess() as process:
        yield process
