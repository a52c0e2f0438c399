from readers.inventory.listing import Listing, Member, Place, decode_name


def test_names_come_back_whole_in_any_encoding():
    names = [b"a/%d.jpg" % number for number in range(10_000)]
    names[4096], names[4097] = "a/café.jpg".encode(), b"a/\xff.jpg"
    listing = Listing("source")
    assert not list(listing.names())
    for name in names:
        listing.add(name, 0, 0)
    assert list(listing.names()) == list(map(decode_name, names))


def test_members_keep_their_places_across_removals_and_archives():
    listing, expected = Listing("first"), []
    for number in range(10_000):
        if number == 4500:
            listing.enter(Place("second"))
        listing.add(b"\xc3\xa9%d" % number, 2 * number, number)
        expected.append(Member(f"é{number}", listing.places[-1].path, 2 * number, number))
    gone = dict.fromkeys((0, 4097, 4499, 4500, 9999), "a reason")
    listing.remove(gone)
    expected = [member for member in expected if member.size not in gone]
    assert list(listing.members()) == expected
    assert list(listing.members(7, 9000)) == expected[7:9000]
