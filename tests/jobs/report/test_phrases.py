"""The figures that `stats` and the report show for a feature."""

import dataprep
from jobs.report.phrases import facts


def test_close_floats_are_shown_with_the_digits_that_tell_them_apart(tmp_path):
    table = tmp_path / "fixes.csv"
    table.write_text("time,latitude,speed\n1700000000.25,59.9112,0.5\n1700000000.75,59.9138,1.25\n")
    features = dataprep.stats(table, workers=1).features
    assert {name: facts(one)["range"] for name, one in features.items()} == {
        "time": "1,700,000,000.25 to 1,700,000,000.75",
        "latitude": "59.9112 to 59.9138",
        "speed": "0.5 to 1.25",
    }
