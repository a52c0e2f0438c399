import pytest

from readers import DataprepError, Feature
from readers.schema import merge_schemas


def merged(a, b):
    forward, backward = (merge_schemas({"a": x}, {"a": y})["a"] for x, y in ((a, b), (b, a)))
    assert forward == backward
    return forward


@pytest.mark.parametrize(
    ("kind", "a", "b", "both"),
    [
        ("int64", "int8", "int64", None),
        ("bytes", "string", "binary", None),
        ("bytes", "decimal128(3, 1)", "decimal128(4, 3)", "decimal128(5, 3)"),
        ("bytes", "decimal128(38, 0)", "decimal128(4, 3)", "decimal256(41, 3)"),
        ("int64", "timestamp[us, tz=+01:00]", "timestamp[us, tz=+02:00]", "timestamp[us, tz=UTC]"),
    ],
)
def test_types_that_store_alike_merge(kind, a, b, both):
    assert merged(Feature(kind, a), Feature(kind, b)) == Feature(kind, both)


@pytest.mark.parametrize(
    ("a", "b"),
    [
        (Feature("int64"), Feature("float")),
        (Feature("int64", "timestamp[ms]"), Feature("int64", "timestamp[us]")),
        (Feature("int64", "timestamp[us]"), Feature("int64", "timestamp[us, tz=UTC]")),
        (Feature("int64", "date32[day]"), Feature("int64", "int64")),
        (Feature("bytes", "double"), Feature("bytes", "string")),
        (
            Feature("int64", shape=(None,)),
            Feature("int64", None, (None,), path=("a", "list", "list")),
        ),
    ],
)
def test_types_whose_stored_values_mean_different_things_do_not(a, b):
    with pytest.raises(DataprepError, match="Feature 'a' is"):
        merged(a, b)


def test_nulls_and_empty_lists_take_the_type_and_shape_of_the_rest():
    image, points = Feature("int64", "uint8", (28, 28)), Feature("float", "float", (None, 2))
    assert merged(image, Feature(None, nullable=True)) == Feature("int64", "uint8", (28, 28), True)
    assert merged(points, Feature(None, shape=(None,))) == points
    assert merged(Feature("int64"), Feature(None, shape=(None,))).shape == (None,)


@pytest.mark.parametrize(
    "damage",
    [{"kind": "int"}, {"shape": [-1]}, {"shape": ["2"]}, {"shape": [2**20] * 2}, {"path": [1]}],
)
def test_a_stored_feature_is_checked(damage):
    with pytest.raises(ValueError, match="describes no feature"):
        Feature.from_json(Feature("int64").to_json() | damage)
