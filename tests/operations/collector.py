"""An OTLP collector on loopback."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer


@contextlib.contextmanager
def collecting(take_spans):
    """Yields its URL."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            # Here, since the soak also runs without the `otlp` extra.
            from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as messages

            content = self.rfile.read(int(self.headers["content-length"]))
            for resource in messages.ExportTraceServiceRequest.FromString(content).resource_spans:
                take_spans(resource.scope_spans[0].spans if self.path == "/v1/traces" else [])
            self.send_response(200)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
