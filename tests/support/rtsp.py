"""A stand-in for a network camera: H.264 over RTSP on loopback."""

import contextlib
import itertools
import socket
import struct
import threading
import time

import pytest

RATE = 50
SDP = (
    "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=camera\r\nc=IN IP4 127.0.0.1\r\nt=0 0\r\n"
    "m=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=fmtp:96 packetization-mode=1\r\n"
    "a=framerate:{rate}\r\na=control:video\r\n"
)


def encode(pictures, rate, *, preset="ultrafast", key_interval=10):
    """The NAL units of each RGB picture, small enough that each fits an RTP packet."""
    av = pytest.importorskip("av")
    codec = av.CodecContext.create("libx264", "w")
    codec.height, codec.width = pictures[0].shape[:2]
    codec.pix_fmt, codec.gop_size, codec.framerate = "yuv420p", key_interval, rate
    codec.options = {"preset": preset, "tune": "zerolatency", "x264-params": "slice-max-size=1200"}
    frames = []
    for number, rgb in enumerate(pictures):
        frame = av.VideoFrame.from_ndarray(rgb, format="rgb24").reformat(format="yuv420p")
        frame.pts = number
        for packet in codec.encode(frame):
            frames.append([unit.rstrip(b"\0") for unit in bytes(packet).split(b"\0\0\1")[1:]])
    return frames


def _accept(listener, frames, rate, loop):
    with contextlib.suppress(OSError):
        while True:
            shown = itertools.cycle(frames) if loop else frames
            threading.Thread(target=_serve, args=(listener.accept()[0], shown, rate), daemon=True).start()


def _serve(peer, frames, rate):
    description = SDP.format(rate=rate)
    replies = {
        "DESCRIBE": f"Content-Type: application/sdp\r\nContent-Length: {len(description)}\r\n\r\n{description}",
        "SETUP": "Session: 1\r\nTransport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n\r\n",
    }
    with contextlib.suppress(OSError), peer, peer.makefile() as requests:
        method = None
        while method != "PLAY":
            lines = list(iter(lambda: requests.readline().strip(), ""))
            if not lines:
                return
            method = lines[0].split()[0]
            counter = next(line for line in lines if line.startswith("CSeq"))
            rest = replies.get(method, "\r\n")
            peer.sendall(f"RTSP/1.0 200 OK\r\n{counter}\r\n{rest}".encode())
        sequence = 0
        for number, units in enumerate(frames):
            for index, unit in enumerate(units, 1):
                sequence = (sequence + 1) % 2**16
                marker = 0x80 if index == len(units) else 0
                packet = struct.pack(">BBHII", 0x80, marker | 96, sequence, number * 90_000 // rate, 1) + unit
                peer.sendall(struct.pack(">cBH", b"$", 0, len(packet)) + packet)
            time.sleep(1 / rate)
        # Closing with a request unread would reset the connection, and lose the frames still on their way.
        peer.shutdown(socket.SHUT_WR)
        requests.read()


@contextlib.contextmanager
def serving(frames, rate, *, loop=False):
    """Shows each client what `encode` gave, and then hangs up or begins again. Gives "127.0.0.1:PORT"."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=_accept, args=(listener, frames, rate, loop), daemon=True)
        thread.start()
        yield f"127.0.0.1:{listener.getsockname()[1]}"
        listener.shutdown(socket.SHUT_RDWR)
        thread.join()


def camera(rgb, count):
    """Serves one picture for `count` frames."""
    return serving(encode([rgb] * count, RATE), RATE)
