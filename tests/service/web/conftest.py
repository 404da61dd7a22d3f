import pytest

from tests.certificates import write_certificate
from tests.service.web.served import PASSWORD, Served


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    """One node for all the tests, each of which has its own series."""
    with Served(tmp_path_factory.mktemp("served")) as served:
        yield served


@pytest.fixture(scope="package")
def secure(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secure")
    write_certificate(folder / "web.pem", "Node.test", "*.rt.test")
    (folder / "password").write_text(f"{PASSWORD}\n", "utf-8")
    with Served(folder, 'certificate = "web.pem"\npassword_file = "password"') as served:
        yield served
