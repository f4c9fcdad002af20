"""`tensord run` on photos, arrays, clips and cameras."""

import contextlib
import json
import os
import pty
import shutil
import signal
import socket
import subprocess
import sys
import threading
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pytest
from PIL import Image

from tensord._preprocess import plan
from tensord_daemon import cli
from tensord_daemon.cli.demo.camera import MODEL as DIGITS
from tensord_daemon.cli.demo.scene import HEIGHT, WIDTH, Scene
from tensord_daemon.cli.run.photos import read_photo
from tensord_native.frames import Converter
from tensord_shm.specs import Metadata, PortSpec
from tests.support import fake, rtsp
from tests.support.needs import corpus, program
from tests.support.pictures import assert_two_dogs, photo


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]


@pytest.fixture
def run(shared_daemon, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def command(*words):
        status = cli.main(["run", *map(str, words), "--runtime-dir", str(shared_daemon.runtime_dir)])
        return Outcome(status, *capsys.readouterr())

    return command


@pytest.fixture
def ssd():
    pytest.importorskip("ai_edge_litert")
    return corpus("tflite/ssd_mobilenet_v1_coco_uint8_postprocess.tflite")


@pytest.fixture
def av():
    return pytest.importorskip("av")


def digit_pictures(count):
    """Square RGB pictures, and the digit in each."""
    scene, frame = Scene(1), np.empty((HEIGHT * 3 // 2, WIDTH), np.uint8)
    margin = (WIDTH - HEIGHT) // 2
    drawn = [(scene.draw(frame), frame[:HEIGHT:4, margin:-margin:4].copy()) for _ in range(count)]
    return [np.dstack([gray] * 3) for _, gray in drawn], [digit for digit, _ in drawn]


def write_clip(av, path, pictures, *, codec="libx264", pixels="yuv420p", rotation=0, **container_options):
    with av.open(str(path), "w", container_options=container_options) as container:
        stream = container.add_stream(codec, Fraction(10))
        stream.height, stream.width = pictures[0].shape[:2]
        stream.pix_fmt = pixels
        if rotation:
            stream.set_display_rotation(rotation)
        for picture in pictures:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24")))
        container.mux(stream.encode())
    return path


def best(line):
    return line["classes"][0]["index"]


def boxes(line):
    return [(found["label"], found["box"]) for found in line["detections"]]


def test_it_prints_the_top_labels_of_each_photo(run):
    model, labels = corpus("tflite/mobilenet_v2_1.0_224_uint8.tflite"), corpus("labels/imagenet_1001.txt")
    parrot, hopper = corpus("images/parrot.jpg"), corpus("images/grace_hopper.bmp")
    status, out, err = run(model, parrot, hopper, "--labels", labels, "--top", 2)
    lines = out.splitlines()
    assert (status, err, len(lines)) == (0, "", 6)
    assert (lines[0], lines[3]) == (str(parrot), str(hopper))
    assert lines[1].endswith("% macaw") and lines[4].endswith("% military uniform")


def test_normalisation_comes_from_the_options_or_is_owned_up_to(run):
    pytest.importorskip("onnxruntime")
    words = corpus("onnx/derived_squeezenet_float32.onnx"), corpus("images/parrot.jpg"), "--json"
    told = run(*words, "--mean", "104,117,123", "--channel-order", "bgr", "--threshold", 0.5)
    assert [each["index"] for each in told.lines[0]["classes"]] == [88] and told.err == ""
    assert "assuming rgb from 0 to 1" in run(*words).err


def test_a_served_model_brings_its_labels(start_daemon, tmp_path):
    (tmp_path / "names.txt").write_text("\n".join(f"d\x1b{digit}" for digit in range(10)))
    daemon = start_daemon(f'[models.reader]\nmodel_path = "{DIGITS}"\nlabels = "{tmp_path}/names.txt"')
    (picture,), (digit,) = digit_pictures(1)
    Image.fromarray(picture).save(tmp_path / "digit.png")
    assert f"% d\\x1b{digit}\n" in daemon.cli("run", "reader", tmp_path / "digit.png").stdout
    assert "did you mean 'reader'" in daemon.cli("run", "raeder", tmp_path / "digit.png").stderr


def test_boxes_are_printed_and_drawn(run, ssd):
    pets = corpus("images/pets.jpg")
    (line,) = run(ssd, pets, "--json", "--output", "boxed.png").lines
    original = np.asarray(Image.open(pets))
    assert_two_dogs(boxes(line), original.shape[1::-1])
    changed = (np.asarray(Image.open("boxed.png")) != original).any(axis=2)
    for x0, y0, x1, y1 in (found["box"] for found in line["detections"]):
        assert changed[y1 - 1, x0:x1].all() and not changed[(y0 + y1) // 2, (x0 + x1) // 2]


def test_boxes_of_a_huge_photo_are_in_its_own_pixels(run, ssd):
    Image.open(corpus("images/pets.jpg")).resize((5001, 3333), Image.NEAREST).save("huge.jpg")
    assert_two_dogs(boxes(run(ssd, "huge.jpg", "--json").lines[0]), (5001, 3333))


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("gray.png", lambda image: image.convert("L")),
        ("palette.gif", lambda image: image.quantize()),
        ("alpha.png", lambda image: image.convert("RGBA")),
        ("gray-alpha.png", lambda image: image.convert("LA")),
        ("cmyk.JPG", lambda image: image.convert("CMYK")),
        ("16-bit.png", lambda image: Image.fromarray(np.asarray(image)[..., 0].astype(np.uint16) * 257)),
        ("16-bit.tif", lambda image: Image.fromarray(np.asarray(image)[..., 0].astype(">u2") * 257)),
        ("float.tif", lambda image: Image.fromarray(np.asarray(image)[..., 0] / np.float32(255))),
    ],
)
def test_photos_in_every_mode(run, tmp_path, name, convert):
    (picture,), (digit,) = digit_pictures(1)
    convert(Image.fromarray(picture)).save(name)
    assert np.abs(np.asarray(read_photo(tmp_path / name), int) - picture).mean() < 6
    assert best(run(DIGITS, name, "--json").lines[0]) == digit


def test_a_photo_is_turned_as_its_exif_says_and_needs_no_suffix(run):
    pictures, digits = digit_pictures(4)
    exif = Image.Exif()
    exif[0x0112] = 6
    for index, picture in enumerate(pictures):
        Image.fromarray(np.rot90(picture)).save(f"photo{index}", "JPEG", exif=exif)
    assert list(map(best, run(DIGITS, *(f"photo{index}" for index in range(4)), "--json").lines)) == digits


def test_what_is_transparent_is_white(tmp_path):
    Image.new("RGBA", (2, 2), (9, 9, 9, 0)).save(tmp_path / "clear.png")
    assert read_photo(tmp_path / "clear.png").getpixel((0, 0)) == (255, 255, 255)


def test_a_bad_source_is_reported_and_the_others_still_run(run, tmp_path, av):
    (picture,), (digit,) = digit_pictures(1)
    odd_name = os.fsdecode(b"caf\xe9\n.jpg")
    Image.fromarray(picture).save(odd_name)
    (tmp_path / "cut.jpg").write_bytes((tmp_path / odd_name).read_bytes()[:900])
    (tmp_path / "empty.png").touch()
    (tmp_path / "notes.txt").write_text("no picture\n" * 999)
    (tmp_path / "album").mkdir()
    faults = {
        "cut.jpg": "truncated",
        "empty.png": "no photo",
        "absent.jpg": "No such file",
        "album": "is a folder",
        "notes.txt": "no video stream",
        "/dev/null": "cannot open it as a V4L2 camera",
    }
    outcome = run(DIGITS, *faults, odd_name, "--json")
    by_source = {line["source"]: line for line in outcome.lines}
    assert outcome.status == 1 and best(by_source["caf\\udce9\n.jpg"]) == digit
    for name, words in faults.items():
        assert words in by_source[name]["error"]["message"] and f"tensord: {name}: " in outcome.err


def test_a_model_that_takes_no_image(run):
    outcome = run(corpus("tflite/hello_world_sine_int8.tflite"), corpus("images/parrot.jpg"))
    assert outcome.status == 1 and "takes no image" in outcome.err


def test_outputs_that_no_decoder_knows_are_an_error_but_can_be_saved(run):
    pytest.importorskip("onnxruntime")
    words = corpus("onnx/yunet_n_dynamic.onnx"), corpus("images/face.jpg"), "--scale=1"
    assert "--size" in run(*words).err
    outcome = run(*words, "--size=96x64")
    assert (outcome.status, outcome.out) == (1, "") and "no decoder recognises" in outcome.err
    assert run(*words, "--size=96x64", "--output=raw.npz").status == 0
    assert np.load("raw.npz")["bbox_8"].shape == (1, 12 * 8, 4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["a.png", "--output=a.png"], "would overwrite the source"),
        (["a.png", "a.png", "--output=out.png"], "need a folder"),
        (["a.png", "--output=out.xyz"], "use a suffix such as .jpg"),
        (["a.png", "--frames=3"], "--frames is for videos"),
        (["a.png", "--size=64x64"], "fixed shape"),
        (["a.png", "--decoder=ssd"], "'ssd' takes boxes"),
        (["a.npy", "--fit=letterbox"], "--fit is for pictures"),
        (["a.npy", "--output=out.png"], ".npy or .npz"),
        (["a.npy", "a.npy", "--output=out.npy"], "need a folder"),
        (["a.npy"], "takes the shape (1, 32, 32, 1)"),
        (["objects.npy"], "no .npy file of numbers"),
    ],
)
def test_what_cannot_work_is_refused(run, words, message):
    Image.new("RGB", (8, 8)).save("a.png")
    np.save("a.npy", np.zeros(3, np.int8))
    np.save("objects.npy", np.array([{}]))
    outcome = run(DIGITS, *words)
    assert outcome.status == 1 and message in outcome.err


def test_arrays_in_and_out(run, tmp_path):
    (tmp_path / "add.fake").write_bytes(fake.model(add=10))
    np.save("x.npy", np.array([1, 2, 3, 4], np.int32))
    np.save("echo.npy", np.zeros(2, np.int64))
    for sources in (["x.npy", "echo.npy"], ["command=echo.npy", "x.npy"]):
        (line,) = run("add.fake", *sources, "--json", "--output=y.npy").lines
        assert line["outputs"][0]["values"] == np.load("y.npy").tolist() == [11, 12, 13, 14]
    assert "int32 (4,) [11 12 13 14]" in run("add.fake", "x.npy", "echo.npy").out
    assert "takes the inputs 'data', 'command'" in run("add.fake", "x.npy").err


def test_each_array_is_a_run_from_the_initial_state(run, tmp_path):
    (tmp_path / "count.fake").write_bytes(fake.model(commands=False, stateful=True))
    for folder in "ab":
        (tmp_path / folder).mkdir()
        np.save(f"{folder}/x.npy", np.full(4, 5, np.int32))
    assert run("count.fake", "a/x.npy", "b/x.npy", "--output=out").status == 0
    first, second = (next(iter(np.load(f"out/{name}.npz").values())) for name in ("x", "x-2"))
    assert np.array_equal(first, second)


def test_every_frame_of_several_clips_gets_its_own_answer(run, av):
    pictures, digits = digit_pictures(12)
    clips = [
        write_clip(av, "plain.mp4", pictures),
        write_clip(av, "phone.mov", [np.rot90(picture) for picture in pictures], rotation=-90),
        write_clip(av, "ten-bit.mkv", pictures, pixels="yuv422p10le"),
        write_clip(av, "webcam.avi", pictures, codec="mjpeg", pixels="yuvj420p"),
        write_clip(av, "odd.nut", [each[1:, 1:] for each in pictures], codec="rawvideo", pixels="nv12"),
        shutil.copy("plain.mp4", "12:30.mp4"),
    ]
    outcome = run(DIGITS, *clips, "--json", "--output=out")
    assert outcome.status == 0, outcome.err
    for clip in clips:
        lines = [line for line in outcome.lines if line["source"] == clip]
        assert [(line["frame"], best(line)) for line in lines] == list(enumerate(digits))
        assert lines[-1]["time"] == pytest.approx(1.1)
        assert f"{clip}: 12 frames done, 0 dropped" in outcome.err
        with av.open(f"./out/{clip[:-4]}.mp4") as written:
            assert [frame.time for frame in written.decode(video=0)] == pytest.approx(np.arange(12) / 10)


@pytest.mark.parametrize("pixels", ["yuv420p", "yuv444p10le"])
@pytest.mark.parametrize("tags", ["bt709:out_range=tv", "bt709:out_range=pc", "bt601:out_range=tv"])
def test_a_clips_colors_reach_the_model_and_the_output(run, av, tmp_path, pixels, tags):
    from tensord_daemon.cli.run.video import VideoReader

    color = (200, 40, 60)
    Image.new("RGB", (64, 64), color).save("flat.png")
    matrix, _, range = tags.replace("bt601", "smpte170m").partition(":out_range=")
    encoding = [
        "-vf",
        f"scale=out_color_matrix={tags},format={pixels}",
        "-colorspace",
        matrix,
        "-color_range",
        range,
    ]
    subprocess.run([program("ffmpeg"), "-v", "error", "-i", "flat.png", *encoding, "flat.mp4"], check=True)
    assert run(DIGITS, "flat.mp4", "--output=out.mp4", "--threshold=1").status == 0

    port = PortSpec(name="image", dtype="uint8", shape=(1, 2, 2, 3), default_shape=(1, 2, 2, 3))
    for name in ("flat.mp4", "out.mp4"):
        with contextlib.closing(VideoReader(tmp_path / name)) as reader:
            (frame,) = reader
        source, tensor = np.empty(frame.layout.nbytes, np.uint8), np.empty(port.shape, np.uint8)
        frame.copy_to(source)
        record = plan(frame.layout, port, port.shape, Metadata()).record
        Converter().convert(record, source.ctypes.data, source.nbytes, tensor.ctypes.data, tensor.nbytes)
        assert np.abs(tensor[0, 1, 1] - np.array(color)).max() <= 5, name


@pytest.mark.parametrize("name", ["out.png", "out.wav", "out.xyz"])
def test_a_video_needs_a_videos_suffix(run, av, name):
    outcome = run(DIGITS, write_clip(av, "clip.mp4", digit_pictures(1)[0]), "--output", name)
    assert (outcome.status, outcome.out) == (1, "") and "such as .mp4" in outcome.err


def test_without_pyav_it_says_what_to_install(shared_daemon, tmp_path):
    (tmp_path / "clip.mp4").touch()
    code = "import sys; sys.modules['av'] = None; from tensord_daemon.cli import main; main()"
    with shared_daemon.python(code, "run", DIGITS, tmp_path / "clip.mp4", stderr=subprocess.PIPE) as process:
        assert "pip install 'tensord[video]'" in process.communicate()[1]


def test_a_clip_may_change_its_size(run, av, tmp_path):
    pictures, digits = digit_pictures(6)
    parts = pictures[:3], [picture[::2, ::2] for picture in pictures[3:]]
    data = [write_clip(av, tmp_path / "part.h264", part).read_bytes() for part in parts]
    (tmp_path / "both.h264").write_bytes(b"".join(data))
    assert list(map(best, run(DIGITS, "both.h264", "--json", "--output=out.mp4").lines)) == digits


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda data: data[:20], "cannot open it"),
        (lambda data: data[: len(data) * 2 // 3], "damaged at frame"),
        (lambda data: data[:-9000] + bytes(5000) + data[-4000:], "damaged at frame"),
    ],
)
def test_a_corrupt_clip_is_an_error(run, av, tmp_path, damage, words):
    clip = write_clip(av, tmp_path / "clip.mp4", digit_pictures(30)[0], movflags="faststart")
    clip.write_bytes(damage(clip.read_bytes()))
    outcome = run(DIGITS, clip)
    assert outcome.status == 1 and words in outcome.err


def test_a_clip_that_is_cut_between_frames_is_an_error(run, av, tmp_path):
    clip = write_clip(av, tmp_path / "clip.mp4", digit_pictures(10)[0], movflags="faststart")
    with av.open(str(clip)) as container:
        end = list(container.demux())[6].pos
    clip.write_bytes(clip.read_bytes()[:end])
    assert "cut short: it ends after 6 of 10 frames" in run(DIGITS, clip).err


def test_an_rtsp_camera_runs_until_it_hangs_up(run, ssd, tmp_path):
    pets = np.ascontiguousarray(photo("pets.jpg"))
    with rtsp.camera(pets, 40) as address:
        outcome = run(ssd, f"rtsp://admin:s3cret@{address}/door?token=s3cret", "--json", "--output=out")
    *results, last = outcome.lines
    assert outcome.status == 1 and "s3cret" not in outcome.out + outcome.err
    assert last["source"] == f"rtsp://{address}/door" and "ended after 40 frames" in last["error"]["message"]
    assert f"{len(results)} frames done, {40 - len(results)} dropped" in outcome.err
    assert results[-1]["frame"] == 39 and (tmp_path / "out/door.mkv").stat().st_size
    assert_two_dogs(boxes(results[-1]), pets.shape[1::-1])


def test_a_slow_reader_gets_a_cameras_newest_frame(av):
    from tensord_daemon.cli.run.video import newest

    taken, all_sent = threading.Event(), threading.Event()

    def camera():
        yield "first"
        taken.wait()
        yield from ("second", "third", "fourth")
        all_sent.set()

    frames = newest(camera())
    assert next(frames) == "first"
    taken.set()
    all_sent.wait()
    assert list(frames) == ["fourth"]


def test_a_camera_outlives_a_crash_of_the_worker(start_daemon, av):
    daemon = start_daemon()
    (picture,), (digit,) = digit_pictures(1)
    with rtsp.camera(picture, 3000) as address:
        command = [sys.executable, "-m", "tensord_daemon", "run", DIGITS, f"rtsp://{address}/", "--json"]
        with subprocess.Popen(command, env=daemon.env, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            daemon.kill_worker()
            daemon.worker()
            os.set_blocking(process.stdout.fileno(), False)
            process.stdout.read()
            os.set_blocking(process.stdout.fileno(), True)
            results = (line for line in map(json.loads, process.stdout) if "error" not in line)
            assert [best(next(results)) for _ in range(3)] == [digit] * 3
            process.terminate()


def test_a_camera_that_stays_silent(run, av, monkeypatch):
    monkeypatch.setattr("tensord_daemon.cli.run.video.TIMEOUT", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        outcome = run(DIGITS, f"rtsp://127.0.0.1:{silent.getsockname()[1]}/")
    assert outcome.status == 1 and "no answer within 0.3 s" in outcome.err


def test_a_camera_that_refuses(run, av):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        outcome = run(DIGITS, f"rtsp://admin:s3cret@127.0.0.1:{closed.getsockname()[1]}/")
    assert outcome.status == 1 and "Connection refused" in outcome.err and "s3cret" not in outcome.err


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_a_video_that_plays(shared_daemon, av, tmp_path, signal_number):
    with rtsp.camera(digit_pictures(1)[0][0], 3000) as address:
        words = "run", DIGITS, f"rtsp://{address}/", "--output", tmp_path / "out.mp4"
        command = [sys.executable, "-m", "tensord_daemon", *words]
        with subprocess.Popen(command, env=shared_daemon.env, stdout=subprocess.PIPE) as process:
            process.stdout.readline()
            process.send_signal(signal_number)
            printed = 1 + len(process.stdout.readlines())
    with av.open(str(tmp_path / "out.mp4")) as written:
        assert (process.returncode, len(list(written.decode(video=0)))) == (130, printed)


def test_progress_goes_to_the_terminal_and_results_to_the_pipe(shared_daemon, av, tmp_path):
    write_clip(av, tmp_path / "clip.mp4", digit_pictures(9)[0])
    command = [sys.executable, "-m", "tensord_daemon", "run", DIGITS, "clip.mp4", "--json", "--frames=5"]
    terminal, device = pty.openpty()
    with os.fdopen(terminal, "rb", buffering=0) as screen, os.fdopen(device, "wb") as stderr:
        env = shared_daemon.env | {"TERM": "xterm"}
        out = subprocess.check_output(command, env=env, stderr=stderr, cwd=tmp_path)
        assert b"0/5" in screen.read(1 << 16)
    assert [json.loads(line)["frame"] for line in out.splitlines()] == [0, 1, 2, 3, 4]
