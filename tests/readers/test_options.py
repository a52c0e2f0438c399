"""NAME=VALUE pairs, as --hook-params, --model-params and readers' options give them."""

import pytest

from readers import DataprepError
from readers.options import parse_params


@pytest.mark.parametrize(
    ("text", "params"),
    [
        ('prompt="a, b=c"', {"prompt": "a, b=c"}),
        ("a='x;y=1', b=2;c = relu ;", {"a": "x;y=1", "b": 2, "c": "relu"}),
        (r'a="say \", b=1";c=true', {"a": 'say ", b=1', "c": True}),
        ("a=['p,q=1', {'k': 'r;s=2'}],b=(1, 2)", {"a": ["p,q=1", {"k": "r;s=2"}], "b": (1, 2)}),
        ("a='x',b='y'", {"a": "x", "b": "y"}),
        ("a=it's;b=Bob's", {"a": "it's", "b": "Bob's"}),
        ("sep=,;b=;c=[a-z]+", {"sep": ",", "b": "", "c": "[a-z]+"}),
        ("", {}),
    ],
)
def test_a_separator_inside_a_literal_belongs_to_it(text, params):
    assert parse_params("--hook-params", text) == params


@pytest.mark.parametrize("text", ["hunter2", "a=1;a=hunter2", "api-key=hunter2"])
def test_a_bad_pair_is_refused_without_showing_it(text):
    with pytest.raises(DataprepError, match="NAME=VALUE") as refusal:
        parse_params("--hook-params", text)
    assert "hunter2" not in str(refusal.value)
