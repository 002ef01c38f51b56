from tests.support.cli import guard  # noqa: F401
