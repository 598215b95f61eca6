import pytest

from support.workers import WorkerProcess


@pytest.fixture(scope="session")
def worker():
    with WorkerProcess() as process:
        yield process
