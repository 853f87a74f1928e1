import pytest
from memplan import BadInput
from memplan._base.sizes import parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("24GiB", 24 << 30),
        ("24gb", 24 * 10**9),
        (" 24 G", 24 << 30),
        ("1.5TiB", 3 << 39),
        ("90%", 900),
        (8734638080, 8734638080),
    ],
)
def test_sizes_as_people_type_them(text, size):
    assert parse_size(text, whole=1000) == size


@pytest.mark.parametrize("text", ["80", "0GiB", "-1GiB", "", "1e9", "24 parsecs", "9" * 5000, "1,5GB"])
def test_unclear_sizes_are_refused(text):
    with pytest.raises(BadInput):
        parse_size(text, whole=1000)
