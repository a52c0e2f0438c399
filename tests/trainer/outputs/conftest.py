from tests.odps.projects import project, server  # noqa: F401
