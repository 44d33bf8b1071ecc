import pytest

from tests.support.servers import SMALLEST_CASCADE, command


@pytest.fixture(scope="package")
def cascade(tmp_path_factory):
    """The real models behind the real command. The first run downloads them."""
    with command(
        tmp_path_factory.mktemp("cascade"), "serve", "--worker", SMALLEST_CASCADE, timeout_s=600
    ) as server:
        yield server
