"""Servers on loopback that speak S3 (moto) and Google Cloud Storage (gcp-storage-emulator).

The environment here points every client at them, or switches it off: fsspec's two, TensorStore's
two, Google's bucket-layout lookups, and both clouds' searches for credentials.
"""

import contextlib
import functools
import http.server
import logging
import os
import re
import sys
import threading
import urllib.parse
import uuid

import fsspec

from isoflop import storage

BUCKET = "bucket"

OFFLINE = {
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "CLOUDSDK_CONFIG": os.devnull,
    "EPATH_USE_TF": "0",
    "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    "NO_GCE_CHECK": "true",
    "TENSORSTORE_GCS_BACKEND": "gcs",
}
_OWN_CREDENTIALS = ("AWS_", "GOOGLE_", "GCE_", "FSSPEC_")


class Server:
    """`requests` has each request's method and path. `fault` may answer one with a status."""

    def __init__(self, scheme):
        self.scheme = scheme
        self.reset()

    def reset(self):
        self.requests, self.uploads, self.fault = [], [], lambda method, path: None

    def folder(self):
        return storage.path_of(f"{self.scheme}://{BUCKET}/{uuid.uuid4().hex[:8]}")

    def written(self, pattern):
        """The names of the objects uploaded so far that `pattern` is found in, with repeats."""
        return [name for name in list(self.uploads) if re.search(pattern, name)]

    def status_for(self, method, path):
        self.requests.append((method, path))
        return self.fault(method, path)


@contextlib.contextmanager
def running(monkeypatch):
    """Starts both servers, and gives them by scheme."""
    for name in [name for name in os.environ if name.startswith(_OWN_CREDENTIALS)]:
        monkeypatch.delenv(name)
    servers = {scheme: Server(scheme) for scheme in ("gs", "s3")}
    with _serving(_gcs(servers["gs"])) as gcs, _serving(_s3(servers["s3"])) as s3:
        for name, value in {
            **OFFLINE,
            "STORAGE_EMULATOR_HOST": gcs,
            "TENSORSTORE_GCS_HTTP_URL": gcs,
            "FSSPEC_GS_TOKEN": "anon",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "test",
            "AWS_ENDPOINT_URL": s3,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
        }.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})  # It is read on import.
        storage.buckets.file_system("s3").mkdir(BUCKET)
        yield servers


@contextlib.contextmanager
def _serving(server):
    threading.Thread(target=server.serve_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


def _s3(seen):
    from moto.server import create_backend_app
    from werkzeug import serving

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto, one_at_a_time = create_backend_app("s3"), threading.Lock()

    def app(environ, respond):
        if status := seen.status_for(environ["REQUEST_METHOD"], environ["RAW_URI"]):
            code = "AccessDenied" if status == 403 else "InvalidRequest"
            respond(f"{status} {code}", [("Content-Type", "application/xml")])
            body = f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()
            return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]
        with one_at_a_time:
            seen.uploads += [environ["PATH_INFO"]] * (environ["REQUEST_METHOD"] == "PUT")
            return list(moto(environ, respond))

    return serving.make_server("127.0.0.1", 0, app, threaded=True)


def _gcs(seen):
    from gcp_storage_emulator import exceptions, server, storage
    from gcp_storage_emulator.handlers import buckets

    logging.getLogger("gcp_storage_emulator").setLevel(logging.CRITICAL)
    objects = storage.Storage(use_memory_fs=True)
    buckets.create_bucket(BUCKET, objects)
    create = objects.create_file

    def create_and_note(bucket, name, *arguments, **options):
        create(bucket, name, *arguments, **options)
        seen.uploads.append(name)

    objects.create_file = create_and_note

    class Handler(server.RequestHandler):
        """With objects' generations, which TensorStore needs and the emulator leaves out."""

        generation = "0"

        def parse_request(self):
            if not super().parse_request():
                return False
            if status := seen.status_for(self.command, self.path) or self._unmet_condition():
                self.rfile.read(int(self.headers.get("Content-Length", 0)))
                self.send_error(status)
            return not status

        def end_headers(self):
            self.send_header("x-goog-generation", self.generation)
            super().end_headers()

        def _unmet_condition(self):
            url = urllib.parse.urlsplit(self.path)
            query = dict(urllib.parse.parse_qsl(url.query))
            name = query.get("name") or urllib.parse.unquote(url.path.partition("/o/")[2])
            with contextlib.suppress(exceptions.NotFound):
                self.generation = objects.get_file_obj(BUCKET, name)["generation"]
            if query.get("ifGenerationMatch", self.generation) != self.generation:
                return 412
            return 304 if query.get("ifGenerationNotMatch") == self.generation != "0" else None

    class Listener(http.server.HTTPServer):
        request_queue_size = 128

        def handle_error(self, request, address):
            if not isinstance(sys.exception(), ConnectionError):  # As from a killed client.
                super().handle_error(request, address)

    return Listener(("127.0.0.1", 0), functools.partial(Handler, objects))


def upload(source, folder):
    for file in source.rglob("*"):
        if file.is_file():
            (folder / str(file.relative_to(source))).write_bytes(file.read_bytes())
    return folder


def download(folder, target):
    """By fsspec alone."""
    with folder.request() as client:
        client.get(f"{folder}/", f"{target}/", recursive=True)
    return target
