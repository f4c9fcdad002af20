"""tensordinfer in real pipelines, under the sanitizers. play.c prints what happens."""

import contextlib
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.support import fake, gstreamer
from tests.support.c_library import call
from tests.support.daemon import Daemon
from tests.support.needs import corpus
from tests.support.pictures import frame_bytes, padded_layout, photo
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.system, pytest.mark.xdist_group("gstreamer")]

SSD = "tflite/ssd_mobilenet_v1_coco_uint8_postprocess.tflite"
FORMATS = [
    "NV12",
    "NV21",
    "I420",
    "YV12",
    "YUY2",
    "UYVY",
    "RGB",
    "BGR",
    "RGBA",
    "BGRA",
    "RGBx",
    "BGRx",
    "GRAY8",
]
BARS = 191 * np.array([[1, 1, 1], [1, 1, 0], [0, 1, 1], [0, 1, 0], [1, 0, 1], [1, 0, 0], [0, 0, 1]])
"""The colours of videotestsrc's smpte75."""
TINY = "video/x-raw,format=RGB,width=16,height=16"
CAMERA = f"videotestsrc is-live=true ! {TINY},framerate=100/1"


class Run:
    def __init__(self, process):
        self.process = process
        self.events = []

    def until(self, wanted, times=1):
        """Read on until that many more events of this name have come."""
        for line in self.process.stdout:
            self.events.append(gstreamer.parse(line))
            if not (times := times - (self.events[-1][0] == wanted)):
                return self
        raise AssertionError(f"the pipeline ended with {self.process.wait()} after {self.events[-3:]}")

    def command(self, word):
        print(word, file=self.process.stdin, flush=True)
        return self.until("obeyed")

    def end(self):
        self.until("counts")
        assert self.process.wait() == 0
        return self

    def __getitem__(self, name):
        return [fields for each, fields in self.events if each == name]

    def times(self, name):
        return [fields["timestamp"] for fields in self[name]]

    def images(self):
        return [
            np.frombuffer(r["tensors"][0], r["dtypes"][0]).reshape(r["shapes"][0])[0]
            for r in self["tensordinfer"]
        ]

    def counts(self):
        return {name: count for name, count in self["counts"][0].items() if count}


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    served = tmp_path_factory.mktemp("served") / "echo"
    served.write_bytes(fake.model(shape=(1, 4, 4, 3), dtype="uint8", commands=False, add=1))
    with Daemon(f"[service]\nthreads = 1\n[models.served]\nmodel_path = '{served}'") as started:
        yield started


@pytest.fixture(scope="module")
def command(tmp_path_factory):
    build = gstreamer.build(tmp_path_factory, "address,undefined")
    flags = call("pkg-config", "--cflags", "--libs", "gstreamer-video-1.0").split()
    program = build.compile(
        tmp_path_factory.mktemp("play") / "play", Path(__file__).with_name("play.c"), flags=flags
    )
    return [program, build.folder / "gstreamer" / "libgsttensord.so"]


@pytest.fixture
def start(command, daemon, tmp_path_factory, tmp_path):
    """The model echoes its input, so its tensors show what the daemon made of a frame."""
    extra = gstreamer.environment(tmp_path_factory) | {"GST_REGISTRY_UPDATE": "no"}
    with contextlib.ExitStack() as stack:

        def start(source, settings="", *options, sink="fakesink", env=daemon.env, **model):
            path = tmp_path / "echo"
            path.write_bytes(
                fake.model(**{"shape": (1, 4, 7, 3), "dtype": "uint8", "commands": False} | model)
            )
            settings += "" if "model=" in settings else f" model={path}"
            pipeline = f"{source} ! tensordinfer name=infer {settings} ! {sink}"
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            process = subprocess.Popen([*command, pipeline, *options], env=env | extra, text=True, **pipes)
            stack.enter_context(process)
            stack.callback(process.kill)
            return Run(process)

        yield start


@pytest.fixture
def occupy(daemon, journal):
    """Takes the daemon's only lane, until the journal's gate opens."""
    with daemon.connect() as runtime:
        executor = runtime.compile(fake.model(journal=journal)).create_executor()

        def occupy():
            fake.prepare(executor, 1000, fake.GATE).submit()
            journal.await_run(1000)

        yield occupy
        journal.open_gate()


def await_queued(daemon, count):
    wait_until(lambda: sum(worker.queued for worker in daemon.status().workers) == count)


def raw_file(tmp_path, rgb, format, **color):
    """A source that pads its rows and takes no pool, with its layout and its bytes."""
    layout = padded_layout(rgb, format, **color)
    colorimetry = "1:3:0:0" if color else "bt601"
    data = frame_bytes(rgb, layout)
    (tmp_path / "raw").write_bytes(data)
    strides, offsets = (",".join(map(str, each)) for each in (layout.strides, layout.offsets))
    source = (
        f"filesrc location={tmp_path}/raw ! rawvideoparse format={format} width={layout.width} height={layout.height} "
        f"frame-size={len(data)} plane-strides=<{strides}> plane-offsets=<{offsets}> colorimetry={colorimetry}"
    )
    return source, layout, data


@pytest.mark.parametrize("format", [*FORMATS, "YUY2,width=141", "NV12,colorimetry=bt709"])
def test_frames_from_videotestsrc_are_not_copied(start, format):
    """Rows of 142 pixels are padded in most formats."""
    caps = f"video/x-raw,width=142,height=50,format={format}"
    run = start(f"videotestsrc pattern=smpte75 num-buffers=5 ! {caps}", "", "protect").end()
    assert run.counts() == {"done": 5}
    expected = np.repeat(BARS @ [[0.299], [0.587], [0.114]], 3, 1) if format == "GRAY8" else BARS
    np.testing.assert_allclose(run.images()[-1][1], expected, atol=17 if format == "GRAY8" else 3)


def test_that_test_would_notice_a_copy(start):
    run = start(f"videotestsrc num-buffers=1 ! {TINY} ! identity drop-allocation=true", "", "protect")
    assert run.process.wait() != 0


@pytest.mark.parametrize(
    ("format", "color"), [("nv12", {}), ("i420", {"matrix": "bt709", "full_range": True}), ("bgr", {})]
)
def test_a_padded_frame_from_elsewhere_is_copied_and_read_as_python_reads_it(
    start, daemon, tmp_path, format, color
):
    rgb = np.random.default_rng(1).integers(0, 256, (30, 50, 3), np.uint8)
    source, layout, data = raw_file(tmp_path, rgb, format, **color)
    model = {"shape": (1, 3, -1, -1), "dtype": "float32"}
    settings = "fit=letterbox mean=1,2,3 scale=0.5 channel-order=bgr shape=1,3,12,12"
    run = start(source, settings, "strides", **model).end()
    assert run.counts() == {"done": 1, "copied": 1}
    assert run["frame"][0]["stride"] == layout.strides[0]
    with daemon.connect() as runtime:
        memory = runtime.allocate_memory(len(data))
        memory.array[:] = data
        frame = runtime.import_frame(
            memory, 50, 30, format, strides=layout.strides, offsets=layout.offsets, **color
        )
        executor = runtime.compile(fake.model(commands=False, **model)).create_executor()
        options = {"fit": "letterbox", "mean": (1, 2, 3), "scale": 0.5, "channel_order": "bgr"}
        executor.set_input_frame(frame, shape=(1, 3, 12, 12), **options)
        executor.run()
        np.testing.assert_array_equal(run.images()[0], executor.get_output()[0])


def test_a_decoders_frames_arrive_in_shared_memory_with_or_without_padding(start):
    clip = corpus("video/car-detection.mp4")
    source = f"filesrc location={clip} ! qtdemux ! avdec_h264 max-threads=1 ! identity eos-after=50"
    padded, plain = start(source, "", "strides").end(), start(source).end()
    assert plain.counts() == {"done": len(plain["frame"])}
    assert padded.counts() == plain.counts()
    assert padded.counts()["done"] >= 49
    np.testing.assert_array_equal(padded.images(), plain.images())


def test_the_model_sees_the_cropped_picture(start):
    """videocrop would only mark its crop if it were allowed to, and the model would then see all the bars."""
    source = "videotestsrc pattern=smpte75 num-buffers=3 ! video/x-raw,format=RGB,width=140,height=50"
    run = start(f"{source} ! videocrop left=101 right=21", "", "strides", "protect").end()
    assert run.counts() == {"done": 3}
    np.testing.assert_allclose(run.images()[-1].reshape(-1, 3), [BARS[5]] * 28, atol=1)


def test_the_video_passes_unchanged_and_each_frame_carries_its_own_results(start, tmp_path):
    frames = np.repeat(np.arange(20, dtype=np.uint8), 16 * 16 * 3)
    (tmp_path / "in").write_bytes(frames)
    source = f"filesrc location={tmp_path}/in ! rawvideoparse format=rgb width=16 height=16 framerate=10/1"
    run = start(source, sink=f"filesink location={tmp_path}/out").end()
    assert (tmp_path / "out").read_bytes() == frames.tobytes()
    assert run.times("frame") == run.times("tensordinfer") == [n * 10**8 for n in range(20)]
    assert run["attached"] == run["tensordinfer"]
    assert [image.max() for image in run.images()] == list(range(20))
    assert {each["duration"] for each in run["attached"]} == {10**8}


def test_detections_are_pythons_and_become_regions(start, daemon, tmp_path):
    rgb = photo("pets.jpg")
    run = start(raw_file(tmp_path, rgb, "rgb")[0], f"model={corpus(SSD)} threshold=0.4 fit=letterbox").end()
    with daemon.connect() as runtime:
        frame = runtime.allocate_frame(rgb.shape[1], rgb.shape[0], "rgb")
        frame.array[...] = rgb
        executor = runtime.compile(corpus(SSD)).create_executor()
        executor.set_input_frame(frame, fit="letterbox")
        executor.run()
        expected = executor.detections(threshold=0.4)
    assert "dog" in [each.label for each in expected]
    (found,) = run["tensordinfer"]
    assert found["labels"] == [each.label for each in expected]
    assert found["indices"] == [each.index for each in expected]
    assert found["boxes"] == [list(each.box) for each in expected]
    assert found["scores"] == pytest.approx([each.score for each in expected])
    regions = [
        (r["label"], [r["x"], r["y"], r["x"] + r["w"], r["y"] + r["h"]], r["score"]) for r in run["region"]
    ]
    assert regions == list(zip(found["labels"], found["boxes"], found["scores"], strict=True))


def test_a_classifier_reports_its_best_classes(start, tmp_path):
    model = corpus("tflite/mobilenet_v1_0.25_224_uint8_metadata.tflite")
    run = start(
        raw_file(tmp_path, photo("parrot.jpg"), "rgb")[0], f"model={model} device=native top-k=2"
    ).end()
    (found,) = run["tensordinfer"]
    assert found["labels"][0] == "macaw"
    assert len(found["scores"]) == 2
    assert "boxes" not in found


def test_a_served_model_is_opened_by_name(start):
    run = start(f"videotestsrc pattern=black num-buffers=1 ! {TINY}", "model=served").end()
    assert run.images()[0].tolist() == np.ones((4, 4, 3)).tolist()


def test_two_elements_in_a_row_share_one_pool(start):
    run = start(f"videotestsrc num-buffers=3 ! {TINY} ! tensordinfer model=served", "", "protect").end()
    assert run.counts() == {"done": 3}
    assert len(run["tensordinfer"]) == 6


def test_the_size_and_format_can_change_while_playing(start):
    sources = [
        f"videotestsrc pattern={colour} num-buffers=2 ! video/x-raw,format={format},width={side},height={side} {tail}"
        for colour, format, side, tail in [
            ("red", "RGB", 16, "! identity drop-allocation=true"),
            ("blue", "BGRA", 64, "! identity drop-allocation=true"),
            ("green", "BGR", 30, ""),
        ]
    ]
    run = start("".join(f"{each} ! joined. " for each in sources) + "concat name=joined").end()
    assert [image[0, 0].argmax() for image in run.images()] == [0, 0, 2, 2, 1, 1]


def test_a_live_source_goes_on_while_the_model_waits_and_the_newest_frame_wins(
    start, occupy, journal, daemon
):
    run = start(CAMERA).until("tensordinfer")
    occupy()
    await_queued(daemon, 1)
    run.command("nothing").until("frame", 30)
    results_before, newest = len(run["tensordinfer"]), run.times("frame")[-1]
    journal.open_gate()
    run.until("tensordinfer", 2)
    assert run.times("tensordinfer")[results_before + 1] >= newest
    wait_until(lambda: any(client.activity.dropped >= 20 for client in daemon.status().clients))
    counts = run.command("eos").end().counts()
    assert counts["done"] + counts["dropped"] == len(run["frame"])
    assert counts.keys() == {"done", "dropped"}
    assert set(run.times("tensordinfer")) < set(run.times("frame"))
    assert run.times("tensordinfer")[-1] == run.times("frame")[-1]
    assert run["attached"] == []


def test_drop_overrules_the_kind_of_source(start):
    waits = start(
        f"videotestsrc is-live=true num-buffers=4 ! {TINY},framerate=100/1", "drop=never", delay_ms=30
    ).end()
    assert waits.counts() == {"done": 4}
    assert len(waits["attached"]) == 4
    drops = start(f"videotestsrc num-buffers=200 ! {TINY}", "drop=always", delay_ms=100).end()
    assert drops.counts()["dropped"] > 100


def test_drawing_downstream_never_reaches_the_model(start):
    source = f"videotestsrc pattern=black is-live=true num-buffers=30 ! {TINY},framerate=200/1"
    run = start(source, sink="videobalance brightness=1 ! fakesink").end()
    assert np.max(run.images()) == 0


def test_priority_decides_who_runs_first(start, occupy, journal, daemon):
    for gray, priority in [(10, "low"), (20, "high")]:
        source = f"videotestsrc pattern=solid-color foreground-color={gray * 0x10101} ! {TINY},framerate=20/1"
        start(source, f"priority={priority}", sink="fakesink sync=true", journal=journal).until("frame")
    occupy()
    await_queued(daemon, 2)
    journal.open_gate()
    wait_until(lambda: journal.runs()[-1] != 1000)
    assert journal.runs()[journal.runs().index(1000) + 1] == 20


@pytest.mark.parametrize("drop", ["never", "always"])
def test_a_seek_and_a_stop_do_not_wait_for_the_model(start, occupy, journal, daemon, drop):
    source = f"videotestsrc ! {TINY},framerate=50/1"
    run = start(source, f"drop={drop}", sink="fakesink sync=true").until("tensordinfer")
    occupy()
    await_queued(daemon, 1)
    run.command("seek")
    before = len(run["tensordinfer"])
    assert "failed" not in run.command("stop").end().counts()
    assert len(run["tensordinfer"]) == before
    assert run["error"] == run["warning"] == []


@pytest.mark.parametrize("drop", ["never", "always"])
def test_results_go_on_after_a_seek_and_a_restart(start, drop):
    run = start(f"videotestsrc ! {TINY},framerate=50/1", f"drop={drop}", sink="fakesink sync=true")
    run.until("tensordinfer").command("seek").until("tensordinfer")
    latest = run["tensordinfer"][-1]
    assert latest["stream-time"] == latest["timestamp"] == latest["running-time"] + 100 * 10**9
    assert run.command("restart").until("tensordinfer").times("tensordinfer")[-1] < 100 * 10**9
    assert run.command("stop").end()["error"] == []


def test_a_camera_outlives_a_crash_of_the_daemon(start, start_daemon):
    own = start_daemon()
    run = start(CAMERA, env=own.env).until("tensordinfer")
    own.stop(9)
    run.command("nothing").until("frame", 20)
    own.start()
    run.command("nothing").until("tensordinfer", 3).command("stop").end()
    assert len(run["warning"]) <= 1
    assert run["error"] == []
    assert "copied" not in run.counts()


def test_a_file_loses_no_frame_to_a_crash_of_the_worker(start, start_daemon, journal):
    own = start_daemon()
    source = f"videotestsrc pattern=white num-buffers=3 ! {TINY}"
    run = start(source, env=own.env, delay_ms=200, journal=journal)
    journal.await_run(255)
    own.kill_worker()
    assert run.end().counts() == {"done": 3}


def test_a_timeout_warns_a_camera_once_and_stops_a_file(start):
    camera = start(CAMERA, "timeout=5", delay_ms=50).until("warning").until("frame", 20).command("stop").end()
    assert (len(camera["warning"]), camera["error"]) == (1, [])
    file = start(f"videotestsrc ! {TINY}", "timeout=5", delay_ms=50).end()
    assert file["error"]
    assert file.counts() == {"failed": 1}


def test_a_full_budget_costs_copies_and_not_the_video(start, start_daemon):
    own = start_daemon("[limits.client]\nbuffers = 7")
    source = f"videotestsrc num-buffers=12 ! {TINY} ! queue"
    counts = start(source, env=own.env, delay_ms=20).end().counts()
    assert counts["done"] == 12
    assert counts["copied"] > 0


@pytest.mark.parametrize(
    ("settings", "model", "says"),
    [
        ("model=./missing.tflite", {}, "missing.tflite"),
        ("model=missing", {}, "no such file"),
        ("model=served device=native", {}, "leave device unset"),
        ("device=nowhere", {}, "nowhere"),
        ("", {"magic": b"junk"}, "format"),
        ("", {"commands": True}, "2 inputs"),
        ("", {"shape": (1, 100)}, "no image"),
        ("drop=always", {"shape": (1, 100)}, "no image"),
        ("results=detections", {}, "output"),
        ("mean=grey", {}, "mean must be"),
        ("scale=1,2,3,4", {}, "scale must be"),
        ("mean=1,2", {}, "mean"),
        ("shape=1,0.5", {}, "whole numbers"),
    ],
)
def test_a_mistake_ends_the_pipeline_with_its_reason(start, settings, model, says):
    run = start(f"videotestsrc ! {TINY}", settings, **model).end()
    assert says in run["error"][0]["text"]


def test_a_short_buffer_is_an_error(start):
    run = start(f"fakesrc sizetype=fixed sizemax=100 filltype=zero ! {TINY},framerate=1/1").end()
    assert "100 bytes" in run["error"][0]["text"]


def test_without_a_daemon_the_error_says_where_it_looked(start):
    run = start("videotestsrc", env={"TENSORD_RUNTIME_DIR": "/nonexistent"}).end()
    assert "/nonexistent" in run["error"][0]["text"]
