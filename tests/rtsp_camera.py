"""A camera on loopback that speaks just enough RTSP: H.264 over TCP, behind a password."""

import base64
import queue
import socketserver
import struct
import threading
from contextlib import contextmanager, suppress
from fractions import Fraction

import av
import numpy as np

PASSWORD = "correct/horse"
SDP = (
    "v=0\r\no=- 0 0 IN IP4 127.0.0.1\r\ns=camera\r\nt=0 0\r\n"
    "m=video 0 RTP/AVP 96\r\na=rtpmap:96 H264/90000\r\na=control:track\r\n"
)


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        with suppress(ConnectionError):
            while request := self.rfile.readline():
                lines = iter(lambda: self.rfile.readline().decode().strip(), "")
                if self.answer(request.split()[0], dict(line.split(": ", 1) for line in lines)):
                    return self.play()
        return None

    def answer(self, method, headers):
        status, body, more = "200 OK", "", "Session: 1\r\n"
        if headers.get("Authorization") != "Basic " + base64.b64encode(f"admin:{PASSWORD}".encode()).decode():
            status, more = "401 Unauthorized", 'WWW-Authenticate: Basic realm="camera"\r\n'
        elif method == b"DESCRIBE":
            body = SDP
        elif method == b"SETUP":
            more += "Transport: RTP/AVP/TCP;unicast;interleaved=0-1\r\n"
        head = f"RTSP/1.0 {status}\r\nCSeq: {headers['CSeq']}\r\n{more}Content-Length: {len(body)}\r\n\r\n"
        self.wfile.write((head + body).encode())
        return method == b"PLAY" and status == "200 OK"

    def play(self):
        """Frames of one grey, `server.level`, until the test hangs up."""
        codec = av.CodecContext.create("libx264", "w")
        codec.width, codec.height, codec.pix_fmt, codec.time_base = 64, 48, "yuv420p", Fraction(1, 25)
        codec.options = {"tune": "zerolatency", "g": "5", "qp": "10"}
        number = sequence = 0
        while True:
            with suppress(queue.Empty):
                return self.server.hang_ups.get(timeout=0.005)
            frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), self.server.level, np.uint8), "rgb24")
            frame.pts = number = number + 1
            for packet in codec.encode(frame):
                units = [unit.rstrip(b"\0") for unit in bytes(packet).split(b"\0\0\1")[1:]]
                for unit in units:
                    sequence += 1
                    last = 0x80 if unit is units[-1] else 0
                    rtp = struct.pack(">BBHII", 0x80, 96 | last, sequence % 2**16, number * 3600, 1) + unit
                    self.wfile.write(struct.pack(">cBH", b"$", 0, len(rtp)) + rtp)


@contextmanager
def serving():
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        server.level, server.hang_ups, server.place = (
            50,
            queue.Queue(),
            f"127.0.0.1:{server.server_address[1]}",
        )
        thread = threading.Thread(target=server.serve_forever, args=(0.02,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            server.hang_ups.put(None)
            thread.join()
