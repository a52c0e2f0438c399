from tests.inline import inline  # noqa: F401
