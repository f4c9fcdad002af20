"""Makes docs/web.png again, from `tensord demo --web`: python -m tests.support.screenshot

The one there is set in Inter, which the page uses if the machine has it (Debian's fonts-inter).
"""

import io
import sys
from subprocess import PIPE, Popen

from PIL import Image

from tests.support import needs
from tests.support.browser import chromium
from tests.support.waiting import wait_until

_SECONDS_OF_PLOT = 46
"""The plots span a minute until they have more than that."""
_DEMO = """
import socket
from tensord_daemon.cli import main
socket.gethostname = lambda: "board"
main(["demo", "--web", "--listen=127.0.0.1:0"])
"""


def _whole_shot(page):
    """All above the tables, unless an event in it still lacks its thumbnail, and so is dark there."""
    places = [page.locator("button.event canvas").nth(row).bounding_box() for row in range(6)]
    bottom = int(page.locator("#tables").bounding_box()["y"])
    shot = Image.open(io.BytesIO(page.screenshot())).convert("RGB").crop((0, 0, 1360, bottom))
    return all(max(shot.getpixel((place["x"] + 22, place["y"] + 22))) > 80 for place in places) and shot


def main():
    with Popen([sys.executable, "-c", _DEMO], stdout=PIPE, text=True) as demo, chromium() as browser:
        try:
            address = next(line for line in demo.stdout if "#token=" in line).strip()
            page = browser.new_page(viewport={"width": 1360, "height": 860}, color_scheme="dark")
            page.wait_for_timeout(1000 * _SECONDS_OF_PLOT)
            page.goto(address)
            page.get_by_text("in scanner").wait_for()
            shot = wait_until(lambda: _whole_shot(page))
        finally:
            demo.terminate()
    shot.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=8).save(needs.ROOT / "docs/web.png", optimize=True)


if __name__ == "__main__":
    main()
