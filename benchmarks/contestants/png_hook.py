"""A hook that decodes. Run on a tar, it prints the seconds that the hook alone takes in a loop."""

from PIL import Image


def prepare_data(file, filename):
    pixels = Image.open(file).convert("RGB").resize((32, 32)).tobytes()
    return {"pixels": pixels, "label": int(filename.split("/")[-2])}


if __name__ == "__main__":
    import io
    import sys
    import tarfile
    import time

    with tarfile.open(sys.argv[1]) as tar:
        files = [(tar.extractfile(member).read(), member.name) for member in tar]
    began = time.perf_counter()
    for data, name in files:
        prepare_data(io.BytesIO(data), name)
    print(time.perf_counter() - began)
