"""A `state_dir` on S3 for the soak: moto on loopback, whose writes can be made to fail."""

import logging
import os
import shutil
import threading

_REFUSAL = b"<Error><Code>QuotaExceeded</Code><Message>The bucket is full</Message></Error>"


class Bucket:
    """Takes the place of a disk."""

    error = "The bucket is full"
    launcher = ()
    folder = "s3://soak/state"

    def __init__(self, copy, environment):
        """Point `environment` at it, and at no other S3."""
        import s3fs
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._copy, self._moto, self._is_full = copy, create_backend_app("s3"), False
        self._lock = threading.Lock()
        server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for variables in (environment, os.environ):
            for name in [name for name in variables if name.startswith("AWS_")]:
                del variables[name]
            variables |= {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}",
                "AWS_ACCESS_KEY_ID": "test",
                "AWS_SECRET_ACCESS_KEY": "test",
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_CONFIG_FILE": os.devnull,
            }
        self._s3 = s3fs.S3FileSystem(use_listings_cache=False)
        self._s3.mkdir("soak")

    def seen_by(self, server):
        """A copy with the logs, and every other file empty."""
        shutil.rmtree(self._copy, ignore_errors=True)
        for key in self._s3.find(self.folder):
            file = self._copy / key.removeprefix("soak/state/")
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(self._s3.cat_file(key) if "/logs/" in key else b"")
        return self._copy

    def fill(self, cluster):
        self._is_full = True

    def free(self, cluster):
        self._is_full = False

    def _answer(self, request, respond):
        if self._is_full and request["REQUEST_METHOD"] == "PUT":
            request["wsgi.input"].read(int(request.get("CONTENT_LENGTH") or 0))
            respond("403 Forbidden", [("content-type", "application/xml")])
            return [_REFUSAL]
        with self._lock:  # moto fails if a key goes while it lists
            return self._moto(request, respond)
