"""Stored names hold no text of a setting, whatever the setting is called."""

import pytest

from dataprep.migrations import upgrade_unit_name
from dataprep.units import unit_name
from readers.base import digest


@pytest.mark.parametrize(
    "name",
    [
        *("auth=SEKRET", "orders/7 sig='a SEKRET'", "orders;n=2;pw=a/SEKRET"),
        *("db://host/orders;cred=SEKRET", "db://host/ds=a/orders/sas=SEKRET"),
    ],
)
def test_text_is_hidden_and_names_stay_distinct(name):
    assert "SEKRET" not in unit_name(name)
    assert unit_name(name) != unit_name(name.replace("SEKRET", "OTHER"))
    assert upgrade_unit_name(name) == unit_name(name)


@pytest.mark.parametrize(
    "name",
    ["ds=2024-03-01/hr=2", "s3://b/country=US/a.parquet", "odps://p/t?partition=c=US", "/a=b"],
)
def test_numbers_and_folders_are_shown(name):
    assert unit_name(name) == name


def test_a_name_that_an_earlier_release_hid_in_part_still_matches():
    name = "db://host/t;user=bob;token=abc"
    stored = f"db://host/t;user=bob;token=...#{digest(name)[:8]}"
    assert upgrade_unit_name(stored) == unit_name(name)
