import pytest
from click.testing import CliRunner
from hypothesis import HealthCheck, settings

from anyshard._cli.main import main

pytest.register_assert_rewrite("support.helpers")

from support.faults.fixtures import *  # noqa: E402, F403
from support.gpu.fixtures import *  # noqa: E402, F403

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def path(tmp_path):
    """Where a checkpoint can go."""
    return tmp_path / "checkpoint"


@pytest.fixture
def cli():
    """Run the command line in this process. A traceback fails the test."""

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result

    return run
