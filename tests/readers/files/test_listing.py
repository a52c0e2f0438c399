from readers.inventory.listing import Listing, decode_name


def test_names_come_back_whole_in_any_encoding():
    names = [b"a/%d.jpg" % number for number in range(10_000)]
    names[4096], names[4097] = "a/café.jpg".encode(), b"a/\xff.jpg"
    listing = Listing("source")
    assert not list(listing.names())
    for name in names:
        listing.add(name, 0, 0)
    assert list(listing.names()) == list(map(decode_name, names))
