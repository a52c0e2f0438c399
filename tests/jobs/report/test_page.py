import html
import io
import json
import os
import re
import shutil
import subprocess
import tarfile

import pytest
from PIL import Image

import dataprep
from jobs.report.page import render
from jobs.report.text import describe
from readers import tfrecord
from tests.commands import fail, run, succeed
from tests.dataprep.statistics.test_stats import foreign
from tests.readers.examples.protos import serialize

MARKUP = "<img src=x onerror=alert(1)>\"'&amp;"
CONTROLS = "a\x1b[31m\nb\u202e"
CONTROLS_SHOWN = r"a\x1b[31m\nb\u202e"

HOOK = f"""
def prepare_data(file, filename):
    if "bad" in filename:
        raise ValueError("<script>document.title = 'run'</script>")
    label = filename.partition("/")[0]
    return {{"data": file.read(), "label": label, "filename": filename, {MARKUP!r}: "x" * 100}}
"""

# The report runs no script, so a page around it looks at what the browser made of it.
PROBE = """<body><iframe src="report.html" width="1200"></iframe>
<iframe src="report.html" width="360"></iframe><pre></pre><script>onload = () => {
  const [wide, narrow] = [...document.querySelectorAll("iframe")].map(f => f.contentDocument);
  const all = selector => [...wide.querySelectorAll(selector)];
  document.querySelector("pre").textContent = JSON.stringify({
    text: wide.body.innerText,
    active: all("script, [onerror], link, iframe").length,
    addresses: all("[src], [href]").map(e => (e.getAttribute("src") || e.hash).slice(0, 10)),
    images: all("img").map(image => image.naturalWidth),
    labels: all("figcaption .label").map(label => label.textContent),
    bars: all("#classes .track i").map(bar => bar.getBoundingClientRect().width),
    overflow: [wide, narrow].map(d => d.documentElement).map(e => e.scrollWidth - e.clientWidth),
  });
}</script>"""


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    names = [f"{MARKUP}/{i}.png" for i in range(6)] + [f"{CONTROLS}/{i}.png" for i in range(3)]
    with tarfile.open(folder / "in.tar", "w") as archive:
        for shade, name in enumerate([*names, "cats/<b>bad.png"]):
            Image.new("L", (20, 20), shade).save(file := io.BytesIO(), "PNG")
            member = tarfile.TarInfo(name)
            member.size = file.tell()
            archive.addfile(member, io.BytesIO(file.getvalue()))
    (folder / "hook.py").write_text(HOOK)
    options = ["--hook", folder / "hook.py", "--on-error", "skip", "--workers", 1]
    succeed("convert", folder / "in.tar", folder / "out", *options)
    return folder / "out"


def test_stats_as_json_and_as_text(dataset):
    found = succeed("stats", dataset)
    assert (found["records"], found["rejected"]) == (9, 1)
    assert {one["name"]: one["count"] for one in found["classes"]} == {MARKUP: 6, CONTROLS: 3}
    assert found["features"]["label"]["present"] == 9
    text = run("stats", dataset).stdout
    assert re.search(rf"^    {re.escape(CONTROLS_SHOWN)} +3 +33.3% +#{{15}}$", text, re.MULTILINE)
    assert not {"\x1b", "\u202e"} & set(text)


def test_a_report_never_replaces_other_files(dataset):
    assert "must end in .html" in fail("report", dataset, "-o", dataset / "manifest.json")


def test_many_classes_and_shards_are_summed_up(tmp_path):
    labels = [n for n in range(300) for _ in range(1 + (n == 7) * 99)]
    for shard in range(133):
        with tfrecord.Writer(str(tmp_path / f"{shard}.tfrecord")) as writer:
            for label in labels[shard::133]:
                writer.write(serialize(label=[label]))
    found = dataprep.stats(tmp_path)
    assert "300, the smallest with 1; the 20 largest:\n    7 " in describe(found)
    page = render("many", found)
    assert all(text in page for text in ("100 · 25.1%", "290 more", "one shard in 2"))


def rectangles(page):
    found = re.findall(r'<rect x="(.*?)" y="(.*?)" width="(.*?)" height="(.*?)"', page)
    return [tuple(map(float, one)) for one in found]


@pytest.mark.parametrize(
    "boxes",
    [
        {"bbox": [20.0, 10.0, 100.0, 50.0]},
        {"bbox": [40, 20, 200, 100], "width": [400], "height": [200]},
        {"xmin": [20], "ymin": [10], "xmax": [120], "ymax": [60]},
        {"box/xmin": [0.1], "box/ymin": [0.1], "box/xmax": [0.6], "box/ymax": [0.6]},
    ],
)
def test_boxes_lie_on_their_objects(tmp_path, boxes):
    Image.new("L", (200, 100)).save(file := io.BytesIO(), "PNG")
    record = serialize(data=[file.getvalue()], label=[MARKUP.encode()], **boxes)
    page = render("boxes", dataprep.stats(foreign(tmp_path / "a.tfrecord", [record]), thumbnails=1))
    assert 'viewBox="0 0 200 100"' in page
    assert rectangles(page) == [(20, 10, 100, 50)]
    assert f"<title>{html.escape(MARKUP)}</title></rect>" in page


def test_a_baseline_is_drawn_beside_the_data(tmp_path):
    for name, kinds in (("old", "aaab"), ("new", "abbb")):
        (tmp_path / f"{name}.csv").write_text("kind,same\n" + ",1\n".join([*kinds * 100, ""]))
    done = succeed("report", "new.csv", "--baseline", "old.csv", cwd=tmp_path)
    assert (done["ok"], done["failed"]) == (False, ["kind"])
    page = (tmp_path / "report.html").read_text()
    assert all(text in page for text in ("75.0% → 25.0%", "25.0% → 75.0%"))
    assert page.count('<article class="failed">') == 1


@pytest.mark.slow
def test_the_report_in_a_browser(dataset, tmp_path):
    browser = shutil.which("chromium") or shutil.which("google-chrome")
    if browser is None:
        pytest.skip("Chromium is not on the PATH")
    assert succeed("report", dataset, cwd=tmp_path)["report"] == str(tmp_path / "report.html")
    assert str(dataset.parent / "out") not in (tmp_path / "report.html").read_text()
    (tmp_path / "probe.html").write_text(PROBE)
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    )
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    command += ["--no-sandbox"] * (os.geteuid() == 0) + [(tmp_path / "probe.html").as_uri()]
    dump = subprocess.run(command, capture_output=True, text=True, timeout=240, check=True).stdout
    seen = json.loads(html.unescape(re.search("<pre>(.*)</pre>", dump, re.DOTALL)[1]))

    assert seen["active"] == 0
    assert set(seen["addresses"]) == {"data:image", "#rejected"}
    assert seen["images"] == [20] * 9
    assert seen["labels"] == [MARKUP] * 6 + [CONTROLS_SHOWN] * 3
    assert seen["bars"][0] == pytest.approx(2 * seen["bars"][1], abs=1)
    assert seen["bars"][1] > 20
    assert "cats/<b>bad.png" in seen["text"]
    assert "<script>document.title = 'run'</script>" in seen["text"]
    assert seen["overflow"] == [0, 0]
