import platform
from unittest import mock

import pytest

from readers.io import allocator


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc has the setting")
@pytest.mark.parametrize(("value", "calls"), [("0", 0), ("1", 2)])
def test_the_setting_can_be_turned_off(monkeypatch, value, calls):
    monkeypatch.setenv("DATAPREP_KEEP_FREED_MEMORY", value)
    with mock.patch("ctypes.CDLL") as library:
        allocator.keep_freed_memory.__wrapped__()
    assert library.return_value.mallopt.call_count == calls
