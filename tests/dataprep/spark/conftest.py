from tests.odps.projects import server  # noqa: F401
