"""The page's jobs, done in Chromium as a user would do them, at a desktop's size and at a phone's."""

import base64
import contextlib
import io
import itertools
import re
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from PIL import Image

import tensord
from tensord_daemon import config
from tensord_daemon.cameras.plans import plan_cameras
from tensord_daemon.cli.demo.parcels.scenes import HEIGHT, WIDTH
from tests.support import needs
from tests.support.browser import BOARD_NAME, DESKTOP, PHONE, chromium
from tests.support.daemon import Daemon
from tests.support.ports import reserved_port
from tests.support.waiting import wait_until
from tests.support.web import WebBridge, parcel_at, parcel_models, saved

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("browser")]

LABEL = "<img src=x onerror=alert(1)>"
ZONE = '<b>"a.b"</b>\\é'
CAMERAS = f"""
[cameras."front.door"]
source = "program"
model = "parcels"
zones.'{ZONE}' = [[0.0, 0.0], [0.4, 0.0], [0.4, 1.0], [0.0, 1.0]]
lines.gate = [[0.5, 0.0], [0.5, 1.0]]
[cameras.broken]
source = "program"
model = "<i>absent</i>"
"""
SIZES = pytest.mark.parametrize("size", [DESKTOP, PHONE], ids=["desktop", "phone"])

# In a row of the canvas through the parcel: where its red begins, and where the first bright line is.
READ_ROW = """canvas => {
  const row = canvas.getContext("2d").getImageData(0, canvas.height / 2, canvas.width, 1).data;
  const first = (test) => {
    for (let x = 0.55 * canvas.width | 0; x < canvas.width; x++) {
      if (test(...row.slice(4 * x, 4 * x + 3))) return x / canvas.width;
    }
  };
  return [first((r, g) => r < 170 && g < 60 && r - g > 80), first((r, g, b) => Math.max(r, g, b) > 190)];
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    with (
        Daemon(parcel_models(tmp_path_factory.mktemp("page"), LABEL) + CAMERAS) as daemon,
        WebBridge(daemon, f"--allow-host={BOARD_NAME}") as bridge,
    ):
        yield daemon, bridge


@pytest.fixture
def visit(browser):
    """Afterwards it checks that no script failed, no policy was broken, and nothing was asked of elsewhere."""
    faults = []

    def open_page(address, size=DESKTOP):
        def check_request(request):
            if (
                not request.url.startswith(address.partition("#")[0])
                or "token" in request.url.partition("#")[0]
            ):
                faults.append(request.url)

        def check_message(message):
            if message.type == "error" and not re.match(
                "Failed to load resource|WebSocket conn", message.text
            ):
                faults.append(message.text)

        page = stack.enter_context(browser.new_context(**size)).new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", check_message)
        page.on("request", check_request)
        page.goto(address)
        return page

    with contextlib.ExitStack() as stack:
        yield open_page
    assert not faults


@contextlib.contextmanager
def filming(daemon, places, camera="front.door"):
    """Feeds pictures with a parcel at each of these places in turn, ten a second, and then lets the camera end."""
    stopping = threading.Event()

    def film():
        for x in itertools.takewhile(lambda _: not stopping.wait(0.1), itertools.cycle(places)):
            feed.put(parcel_at(x))

    with tensord.connect(daemon.runtime_dir) as runtime:
        with runtime.feed(camera, WIDTH, HEIGHT, "rgb") as feed:
            thread = threading.Thread(target=film)
            thread.start()
            try:
                yield
            finally:
                stopping.set()
                thread.join()
        wait_until(
            lambda: all(each.state != "streaming" for each in runtime.cameras() if each.name == camera)
        )


def card(page, name="front.door"):
    return page.get_by_role("article", name=name)


def wait_for_text(scope, text):
    scope.get_by_text(text).locator("visible=true").first.wait_for()


def assert_fits(page):
    assert page.evaluate("document.documentElement.scrollWidth") == page.viewport_size["width"]


def painted(canvas, size):
    """Its pixels at this size, once it has any."""
    address = wait_until(
        lambda: canvas.evaluate("canvas => canvas.width == canvas.clientWidth && canvas.toDataURL()")
    )
    file = io.BytesIO(base64.b64decode(address.partition(",")[2]))
    return np.asarray(Image.open(file).convert("RGB").resize(size), int)


def subscribers(daemon):
    return next(camera.subscribers for camera in daemon.status().cameras if camera.name == "front.door")


@SIZES
def test_a_wrong_token_is_told_so_and_the_right_one_is_kept_out_of_sight(site, visit, size):
    _, bridge = site
    page = visit(bridge.url + "é", size)
    wait_for_text(page, "The token is wrong")
    assert page.locator("main").is_hidden()
    assert_fits(page)
    page.keyboard.insert_text(bridge.url)
    page.keyboard.press("Enter")
    card(page).wait_for()
    page.reload()
    card(page).wait_for()
    assert "token" not in page.url and not page.context.cookies()
    page.get_by_role("button", name="Forget the token").click()
    wait_for_text(page, "This page is private")


@SIZES
def test_boxes_are_in_step_with_the_picture_and_an_offline_camera_says_why(site, visit, size):
    daemon, bridge = site
    page = visit(bridge.url, size)
    wait_for_text(card(page, "broken"), "serves no model '<i>absent</i>'")
    with filming(daemon, [660, 690, 720, 690]):
        wait_for_text(card(page), LABEL)
        card(page).locator(".veil").wait_for(state="hidden")
        edges = set()

        def note_edge():
            red, line = card(page).locator("canvas").evaluate(READ_ROW)
            if red and line:
                assert (
                    abs(red - line) < 15 / WIDTH
                )  # The parcel moves by twice that from one picture to the next.
                edges.add(round(red * WIDTH / 30))
            return len(edges) == 3

        wait_until(note_edge)
        assert_fits(page)
    wait_for_text(card(page), "Offline")


@SIZES
def test_events_have_snapshots_and_names_stay_text(site, visit, size):
    daemon, bridge = site
    page = visit(bridge.url, size)
    page.get_by_role("link", name="Events").click()
    with filming(daemon, [*range(330, 570, 30), *range(570, 330, -30)]):
        wait_for_text(page.locator("#events"), f"{LABEL} entered {ZONE}")
        wait_for_text(page.locator("#events"), "crossed gate, going right")
    wait_for_text(page.locator("#event-list > :first-child"), "went offline")
    door = next(camera for camera in daemon.status().cameras if camera.crossings)
    gate = door.crossings["gate"]
    totals = f"{ZONE}: {door.entries[ZONE]} entered · gate: {gate['left']} left, {gate['right']} right"
    wait_for_text(card(page).locator(".totals"), totals)
    row = page.get_by_role("button", name="crossed gate, going right").first.element_handle()
    row.scroll_into_view_if_needed()
    has_red = """canvas => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data
      .some((level, at, levels) => at % 4 == 0 && level < 170 && level - levels[at + 1] > 90)"""
    wait_until(lambda: row.query_selector("canvas").evaluate(has_red))
    row.press("Enter")
    wait_until(lambda: page.get_by_role("dialog", name=LABEL).locator("canvas").evaluate(has_red))
    page.keyboard.press("Escape")
    assert row.evaluate("row => row === document.activeElement")
    assert page.locator("main img, main i").count() == 0


@SIZES
def test_the_load_is_shown_and_cameras_out_of_sight_get_no_pictures(site, visit, size):
    daemon, bridge = site
    page = visit(bridge.url, size | {"viewport": size["viewport"] | {"height": 400}})
    with filming(daemon, [700]):
        wait_until(lambda: subscribers(daemon) == 2)
        page.get_by_role("link", name="Try a photo").click()
        wait_until(lambda: subscribers(daemon) == 1)
        wait_for_text(page.locator("#rate-plot"), re.compile(r"parcels [1-9]"))
        wait_for_text(page.locator("#busy-plot"), re.compile(r"native \d+%"))
        for table, name in (("Devices", "native"), ("Models", "digits"), ("Clients", "camera front.door")):
            wait_for_text(page.get_by_role("region", name=table, exact=True), name)
        wait_for_text(page.get_by_role("row", name="camera front.door"), "parcels")
        has_line = """canvas => canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data
          .some((level, at, levels) => at % 4 == 0 && levels[at + 1] - level > 100)"""
        wait_until(lambda: page.locator("#rate-plot canvas").evaluate(has_line))
    assert_fits(page)


@SIZES
def test_a_photo_is_answered_and_a_bad_file_is_explained(site, visit, size, tmp_path):
    page = visit(site[1].url, size)
    tile, answer = page.get_by_role("button", name="parcels Drop a photo"), page.locator("#answer")

    def choose(name, content):
        (tmp_path / name).write_bytes(content)
        with page.expect_file_chooser() as chooser:
            tile.press("Enter")
        chooser.value.set_files(tmp_path / name)

    choose("<u>notes.jpg", b"Dear diary,")
    wait_for_text(answer, "It is no photo")
    wait_for_text(answer, "parcels on <u>notes.jpg")
    choose("film.jpg", bytes(33 << 20))
    wait_for_text(answer, "over the limit of 32.0 MiB")
    dragged = page.evaluate_handle(
        """bytes => {
          const data = new DataTransfer();
          data.items.add(new File([new Uint8Array(bytes)], "a.png"));
          return data;
        }""",
        list(saved(parcel_at(700))),
    )
    tile.dispatch_event("drop", {"dataTransfer": dragged})
    wait_for_text(answer, "1 object with")
    wait_for_text(answer, LABEL)
    wait_until(lambda: all(answer.locator("canvas").evaluate(READ_ROW)))
    assert np.allclose(answer.locator("canvas").evaluate(READ_ROW), 640 / WIDTH, atol=0.015)
    assert_fits(page)


def pasted(page):
    """What is on the clipboard, read as a user would read it."""
    other = page.context.new_page()
    other.set_content("<textarea></textarea>")
    other.locator("textarea").press("Control+V")
    return other.locator("textarea").input_value()


def accepted(toml, folder):
    """The camera that the daemon makes of the lines."""
    camera = '[cameras.c]\nsource = "program"\nmodel = "parcels"\n'
    (folder / "tensord.toml").write_text(parcel_models(folder) + camera + toml, encoding="utf-8")
    return plan_cameras(config.load(folder / "tensord.toml"))["c"].settings


@SIZES
def test_a_drawn_zone_is_copied_as_toml_that_the_daemon_takes(site, visit, size, tmp_path):
    daemon, bridge = site
    before = daemon.config_path.read_bytes()
    page = visit(bridge.url.replace("127.0.0.1", BOARD_NAME), size)
    with filming(daemon, [700]):
        card(page).get_by_role("button", name="Draw").click()
    canvas, copy = page.get_by_role("application"), page.get_by_role("button", name="Copy TOML")
    box, corners = canvas.bounding_box(), [(0.2, 0.2), (0.9, 0.3), (0.6, 0.8)]
    for x, y in corners:
        assert copy.is_disabled()
        (canvas.tap if size is PHONE else canvas.click)(
            position={"x": x * box["width"], "y": y * box["height"]}
        )
    if size is DESKTOP:
        page.mouse.down()
        page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] + 30)
        page.mouse.up()
        corners[-1] = (0.5, 1.0)
    page.get_by_label("Name").fill('my "porch"')
    copy.click()
    wait_for_text(page, "Copied")
    toml = pasted(page)
    zones = accepted(toml, tmp_path).zones
    assert '[cameras."front.door"]' in toml and list(zones) == [ZONE, 'my "porch"']
    assert np.allclose(zones['my "porch"'], corners, atol=0.01)
    assert daemon.config_path.read_bytes() == before


def test_the_page_refuses_the_same_zones_as_the_daemon(site, visit):
    generator = np.random.default_rng(0)
    zones = [(generator.integers(0, 11, (corners, 2)) / 10).tolist() for corners in [3, 4, 5, 6] * 200]
    cameras = {
        str(number): config.CameraTable(source="program", model="m", zones={"a": tuple(map(tuple, zone))})
        for number, zone in enumerate(zones)
    }
    plans = plan_cameras(config.Config(models={"m": config.ServedModel()}, cameras=cameras))
    advice = visit(site[1].url).evaluate(
        """async zones => {
          const { whatIsMissing } = await import("./toml.js");
          return zones.map((zone) => whatIsMissing("zones", "a", zone));
        }""",
        zones,
    )
    assert list(map(bool, advice)) == [isinstance(plan, tensord.ConfigError) for plan in plans.values()]
    assert "" in advice and any("edges cross" in text for text in advice)


def test_the_tags_of_zones_and_lines_do_not_cover_each_other(site, visit):
    tags = visit(site[1].url).evaluate(
        """async () => {
          const { drawPicture } = await import("./overlay.js");
          const context = new OffscreenCanvas(320, 180).getContext("2d");
          const tags = [];
          context.roundRect = (x, y, width, height) => tags.push([x, y, x + width, y + height]);
          const zones = { porch: [[0.5, 0], [1, 1], [0.5, 1]], sky: [[0, 0], [1, 0], [0, 0.01]] };
          const lines = { gate: [[0.5, 0], [0.5, 1]], step: [[0.6, 0], [0.52, 0.95]], top: [[0, 0], [1, 0]] };
          drawPicture({ context, width: 320, height: 180 }, { width: 320 }, { zones, lines });
          return tags;
        }"""
    )
    assert len(tags) == 5 and all(0 <= top < bottom <= 180 for _, top, _, bottom in tags)
    for one, other in itertools.combinations(tags, 2):
        assert (np.maximum(one[:2], other[:2]) >= np.minimum(one[2:], other[2:])).any()


def test_a_line_is_drawn_by_keyboard_alone(site, visit, tmp_path):
    daemon, bridge = site
    page = visit(bridge.url)

    def press(keys):
        for key in keys.split():
            page.keyboard.press(key)

    def tab_to(control):
        for _ in range(20):
            press("Tab")
            if control.evaluate("control => control === document.activeElement"):
                return
        pytest.fail("Tab does not lead there")

    with filming(daemon, [700]):
        wait_for_text(card(page), LABEL)
    tab_to(card(page).get_by_role("button", name="Draw"))
    press("Enter Tab ArrowRight Shift+Tab ArrowUp Enter Backspace ArrowUp Enter")
    press("ArrowDown ArrowDown ArrowDown Shift+ArrowLeft Space")
    tab_to(page.get_by_role("button", name="Copy TOML"))
    press("Enter")
    lines = accepted(pasted(page), tmp_path).lines
    assert lines == {"gate": ((0.5, 0), (0.5, 1)), "line1": ((0.5, 0.4), (0.495, 0.55))}


def test_it_says_how_to_begin_and_recovers_from_restarts(start_daemon, stack, visit, tmp_path):
    daemon = start_daemon()
    daemon.stop()
    port = stack.enter_context(reserved_port())
    bridge = stack.enter_context(WebBridge(daemon, f"--listen=127.0.0.1:{port}"))
    page = visit(bridge.url, PHONE)
    wait_for_text(page, "tensord serve")
    daemon.start()
    for section, advice in (("#cameras", "No cameras yet"), ("#photo", "No served models yet")):
        wait_for_text(page.locator(section), advice)
        (tmp_path / "advice.toml").write_text(page.locator(f"{section} pre").inner_text())
        assert config.load(tmp_path / "advice.toml").models
    assert_fits(page)
    daemon.reload(parcel_models(tmp_path, LABEL) + CAMERAS)
    for process, notice in ((daemon, "No daemon"), (bridge, "No bridge")):
        with filming(daemon, [700]):
            wait_for_text(card(page), LABEL)
        process.stop()
        wait_for_text(page, notice)
        wait_for_text(card(page), "No connection")
        process.start()
    with filming(daemon, [100]):
        wait_for_text(card(page), f"{LABEL} in {ZONE}")
    assert page.locator("#trouble").is_hidden()


@pytest.mark.parametrize(
    ("model", "photo", "label"),
    [
        ("detectors/yolov8n_seg_256_int8.tflite", "pets.jpg", "dog"),
        ("detectors/yolov8n_pose_256_int8.tflite", "astronaut.png", "class 0"),
    ],
    ids=["masks", "keypoints"],
)
def test_masks_and_keypoints_are_drawn_where_the_client_library_has_them(site, visit, model, photo, label):
    daemon, bridge = site
    picture = Image.open(needs.corpus(f"images/{photo}")).convert("RGB").resize((512, 512))
    settings = f'model_path = "{needs.corpus(model)}"\n[cameras.real]\nsource = "program"\nmodel = "real"\n'
    before = daemon.config_path.read_text()
    daemon.reload(f"{before}[models.real]\n{settings}")
    page, runtime = visit(bridge.url), daemon.connect()
    card(page, "real").get_by_role("button", name="Enlarge").click()
    with runtime.subscribe("real") as results, runtime.feed("real", 512, 512, "rgb") as feed:
        seen = card(page, "real").locator(".seen")
        wait_until(
            lambda: (feed.put(np.asarray(picture)), page.wait_for_timeout(100), label in seen.inner_text())[2]
        )
        found = results.get(60).detections()
        drawn = painted(card(page, "real").locator("canvas"), picture.size)
    daemon.reload(before)
    if found[0].keypoints:
        points = [
            (round(y), round(x))
            for x, y, score in found[0].keypoints
            if score > 0.5 and min(x, y) > 0 and max(x, y) < 511
        ]
        assert len(points) >= 5 and all(drawn[point].min() > 200 for point in points)
    else:
        masks = np.zeros((512, 512), bool)
        for each in found:
            masks[each.box[1] : each.box[3], each.box[0] : each.box[2]] |= each.mask
        is_tinted = np.abs(drawn - np.asarray(picture)).max(axis=2) > 25
        assert is_tinted[masks].mean() > 0.85 and is_tinted[~masks].mean() < 0.15


def test_a_segmenters_classes_are_listed_and_tinted(site, visit):
    daemon, bridge = site
    model, labels = map(
        needs.corpus, ("tflite/deeplabv3_mnv2_dm05_pascal_uint8.tflite", "labels/pascal_voc_21.txt")
    )
    before = daemon.config_path.read_text()
    daemon.reload(f'{before}[models.deeplab]\nmodel_path = "{model}"\nlabels = "{labels}"\n')
    page, photo = visit(bridge.url), needs.corpus("images/bird_segmentation.bmp")
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="deeplab Drop a photo").click()
    chooser.value.set_files(photo)
    wait_for_text(page.locator("#answer-list"), "bird")
    daemon.reload(before)
    picture = Image.open(photo).convert("RGB")
    change = np.abs(painted(page.locator("#answer canvas"), picture.size) - np.asarray(picture)).max(axis=2)
    share = int(page.locator("#answer-list li", has_text="bird").inner_text().split()[-1].rstrip("%"))
    assert share > 10 and abs(100 * np.mean(change > 20) - share) < 6


def test_the_demo_shows_it_with_no_set_up(visit):
    command = [sys.executable, "-m", "tensord_daemon", "demo", "--web", "--listen=127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as demo:
        try:
            page = visit(next(line for line in demo.stdout if "#token=" in line).strip())
            wait_for_text(card(page, "turntable"), re.compile(r"parcel \(2\).*parcel \(5\).*parcel \(8\)"))
            wait_for_text(page.locator("#events"), "crossed gate, going right")
        finally:
            demo.send_signal(signal.SIGINT)
        assert (demo.communicate()[1], demo.returncode) == ("", 0)
