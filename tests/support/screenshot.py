"""Makes docs/web.png again, from `tensord demo --web`: python -m tests.support.screenshot

The one there is set in Inter, which the page uses if the machine has it (Debian's fonts-inter).
"""

import io
import sys
from subprocess import PIPE, Popen

from PIL import Image

from tests.support import needs
from tests.support.browser import chromium

_SECONDS_OF_PLOT = 50
"""The plots span a minute until they have more than that."""
_DEMO = """
import socket
from tensord_daemon.cli import main
socket.gethostname = lambda: "board"
main(["demo", "--web", "--listen=127.0.0.1:0"])
"""


def main():
    with Popen([sys.executable, "-c", _DEMO], stdout=PIPE, text=True) as demo, chromium() as browser:
        try:
            address = next(line for line in demo.stdout if "#token=" in line).strip()
            page = browser.new_page(viewport={"width": 1360, "height": 860}, color_scheme="dark")
            page.wait_for_timeout(1000 * _SECONDS_OF_PLOT)
            page.goto(address)
            for state in ("visible", "hidden", "visible"):
                page.get_by_text("in scanner").wait_for(state=state)
            page.wait_for_timeout(1500)
            tables = page.locator("#tables").bounding_box()
            shot = page.screenshot(clip={"x": 0, "y": 0, "width": 1360, "height": tables["y"]})
        finally:
            demo.terminate()
    picture = Image.open(io.BytesIO(shot)).convert("RGB")
    picture.quantize(256, Image.Quantize.MAXCOVERAGE, kmeans=8).save(
        needs.ROOT / "docs/web.png", optimize=True
    )


if __name__ == "__main__":
    main()
