import warnings

import pytest

import foredraft
from tests.server.harness import command


@pytest.fixture(scope="session")
def server(tiny_folder, tmp_path_factory):
    """The real command, on the tiny model."""
    log = tmp_path_factory.mktemp("server") / "log"
    with command(tiny_folder, log, "--name", "tiny", "--budget", "6") as endpoint:
        yield endpoint


@pytest.fixture(scope="session")
def plain(tiny_folder):
    """The oracle: plain decoding, one request at a time."""
    return foredraft.load(tiny_folder, draft="none", prefix_cache=0, threads=1)


@pytest.fixture(autouse=True)
def legacy_endpoint():
    warnings.filterwarnings("ignore", "deprecated$", DeprecationWarning)  # the client's view of /v1/completions


@pytest.fixture
def load(tiny_folder):
    return lambda **options: foredraft.load(tiny_folder, **{"draft": "lookup", "budget": 6, "threads": 1} | options)
