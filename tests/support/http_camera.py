"""A stand-in for a camera that speaks HTTP on loopback."""

import contextlib
import http.server
import io
import threading

from PIL import Image


class _Request(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests += 1
        with contextlib.suppress(ConnectionError):
            self.server.answer(self, self.server.requests - 1)

    def snapshot(self, level, with_length=True):
        self.send_response(200)
        self._jpeg(level, (64, 64), with_length)

    def mjpeg(self, levels, interval=0.02, size=(64, 64)):
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
        self.end_headers()
        for level in levels:
            self.wfile.write(b"--frame\r\n")
            self._jpeg(level, size)
            self.wfile.write(b"\r\n")
            if self.server.closing.wait(interval):
                break

    def hang(self):
        self.server.closing.wait()

    def _jpeg(self, level, size, with_length=True):
        jpeg = io.BytesIO()
        Image.new("RGB", size, (level,) * 3).save(jpeg, "JPEG")
        self.send_header("Content-Type", "image/jpeg")
        if with_length:
            self.send_header("Content-Length", str(jpeg.tell()))
        self.end_headers()
        self.wfile.write(jpeg.getvalue())

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def camera(answer, port=0):
    """Gives "http://127.0.0.1:PORT". `answer(request, number)` handles each request, counted from 0."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", port), _Request) as server:
        server.answer, server.requests, server.closing = answer, 0, threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.closing.set()
            server.shutdown()
