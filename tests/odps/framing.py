"""The tunnel's framing of Arrow batches, written apart from pyodps's."""

import struct

import pyarrow as pa
from fastcrc import crc32

CHUNK = 4096


def checksum(data):
    return struct.pack("!I", crc32.iscsi(bytes(data)))


def frame(batches):
    payload = b"".join(batch.serialize().to_pybytes() for batch in batches)
    whole = len(payload) - len(payload) % CHUNK
    chunks = (payload[at : at + CHUNK] for at in range(0, whole, CHUNK))
    framed = b"".join(chunk + checksum(chunk) for chunk in chunks)
    return struct.pack("!I", CHUNK) + framed + payload[whole:] + checksum(payload)


def unframe(body, schema):
    if body == bytes(4):
        return schema.empty_table()
    (size,) = struct.unpack("!I", body[:4])
    payload = bytearray()
    for at in range(4, len(body), size + 4):
        piece = body[at : at + size + 4]
        payload += piece[:-4]
        assert piece[-4:] == checksum(piece[:-4] if len(piece) == size + 4 else payload)
    return pa.ipc.open_stream(schema.serialize().to_pybytes() + payload).read_all()
