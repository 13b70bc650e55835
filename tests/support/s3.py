"""A real S3 server on the loopback address, and a proxy that counts and disturbs its requests."""

import http.client
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

HOST, BUCKET, KEY, SECRET = "127.0.0.1", "bucket", "tests", "only-for-tests"
_REFUSALS = {403: "AccessDenied", 500: "InternalError", 501: "NotImplemented", 503: "SlowDown"}


def free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def environment(port, **others):
    """Return the variables with which s3fs talks to this port and to nothing else."""
    return {
        "AWS_ENDPOINT_URL": f"http://{HOST}:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://{HOST}:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_MAX_ATTEMPTS": "2",
        "no_proxy": HOST,
        **others,
    }


@contextmanager
def configured(variables, **options):
    """Set up this process for a store, with the smallest parts that S3 takes."""
    import fsspec

    options = {
        "endpoint_url": variables["AWS_ENDPOINT_URL"],
        "default_block_size": 5 << 20,
    } | options
    with patch.dict(os.environ, variables), patch.dict(fsspec.config.conf, {"s3": options}):
        yield


@contextmanager
def minio(folder):
    """Run a server with one empty bucket, and yield its port and a client of it."""
    import botocore.session

    search = os.pathsep.join([os.environ.get("PATH", ""), os.path.dirname(sys.executable)])
    program = shutil.which("minio", path=search)
    assert program, "MinIO is not on PATH. Run `python scripts/install_minio.py`."
    port = free_port()
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
    variables = {f"MINIO_{name}": value for name, value in settings.items()}
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(
            [program, "server", "--quiet", "--address", f"{HOST}:{port}", folder / "data"],
            env={**variables, "HOME": str(folder), "PATH": os.defpath, "CI": "on"},
            stdout=log,
            stderr=log,
        ) as server,
    ):
        try:
            deadline = time.monotonic() + 120
            while not _is_ready(port):
                assert server.poll() is None, (folder / "log").read_text()
                assert time.monotonic() < deadline, "MinIO has not started."
                time.sleep(0.05)
            with patch.dict(os.environ, environment(port, AWS_MAX_ATTEMPTS="8")):
                client = botocore.session.Session().create_client("s3")
                client.create_bucket(Bucket=BUCKET)
            yield port, client
        finally:
            server.kill()


def _is_ready(port):
    with suppress(OSError), closing(http.client.HTTPConnection(HOST, port, timeout=5)) as line:
        line.request("GET", "/minio/health/cluster")
        return line.getresponse().status == 200
    return False


@dataclass
class Request:
    method: str
    path: str
    headers: dict
    received: int = 0
    is_done: threading.Event = field(default_factory=threading.Event)

    def is_of(self, method, text):
        return self.method == method and text in self.path


class Proxy(ThreadingHTTPServer):
    """Passes requests on to the server, as ``rule(request)`` says.

    A rule returns None to pass one on, an HTTP status to refuse it, "drop" to close its connection,
    "cut" to pass on half of its body, "lose" to keep back the answer, or "halve" for half of that;
    or "unconditional" to pass it on without its conditions, as a server that ignores them.
    """

    request_queue_size = 64

    def __init__(self, target):
        super().__init__((HOST, 0), _Handler)
        self.target, self.port = target, self.server_address[1]
        self.reset()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def reset(self, rule=lambda request: None):
        self.rule, self.requests = rule, []

    def wait_until_idle(self):
        """Wait until the server has answered what killed clients have sent."""
        for request in self.requests:
            assert request.is_done.wait(60)

    def close(self):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], ConnectionError):  # Clients are killed.
            super().handle_error(request, address)


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.server.requests.append(request := Request(self.command, self.path, headers))
        try:
            self.pass_on(request, body, self.server.rule(request))
        finally:
            request.is_done.set()

    def pass_on(self, request, body, fault):
        self.close_connection = fault in ("drop", "cut", "lose", "halve")
        if fault == "unconditional":
            request.headers = _without_conditions(request, body)
        if isinstance(fault, int):
            text = f"<Error><Code>{_REFUSALS[fault]}</Code><Message>No.</Message></Error>".encode()
            self.answer(fault, [("Content-Length", len(text))], text * (self.command != "HEAD"))
        elif fault != "drop":
            with closing(http.client.HTTPConnection(HOST, self.server.target, timeout=60)) as line:
                line.request(self.command, self.path, _cut(body, fault == "cut"), request.headers)
                if fault == "cut":
                    return
                answer = line.getresponse()
                data, kept = answer.read(), answer.getheaders()
            request.received = len(data)
            if answer.chunked:
                kept = [each for each in kept if each[0] != "Transfer-Encoding"]
                kept.append(("Content-Length", len(data)))
            if fault != "lose":
                self.answer(answer.status, kept, _cut(data, fault == "halve"))

    def answer(self, status, headers, data):
        self.send_response_only(status)
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay


def _without_conditions(request, body):
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    signed = AWSRequest(
        request.method, f"http://{request.headers['host']}{request.path}", data=body
    )
    S3SigV4Auth(Credentials(KEY, SECRET), "s3", "us-east-1").add_auth(signed)
    return {"host": request.headers["host"], **signed.headers}


def _cut(data, is_cut):
    return data[: len(data) // 2] if is_cut else data


class Folder:
    """One test's folder in the bucket. Its methods ask the server itself, not the proxy."""

    def __init__(self, client, name):
        self._client, self._prefix, self.url = client, f"{name}/", f"s3://{BUCKET}/{name}"

    def sizes(self):
        listed = self._client.list_objects_v2(Bucket=BUCKET, Prefix=self._prefix)
        return {e["Key"].removeprefix(self._prefix): e["Size"] for e in listed.get("Contents", [])}

    def uploads(self):
        listed = self._client.list_multipart_uploads(Bucket=BUCKET).get("Uploads", [])
        return [each["Key"] for each in listed if each["Key"].startswith(self._prefix)]

    def get(self, name):
        return self._client.get_object(Bucket=BUCKET, Key=self._prefix + name)["Body"].read()

    def put(self, name, data):
        self._client.put_object(Bucket=BUCKET, Key=self._prefix + name, Body=data)

    def delete(self, name):
        self._client.delete_object(Bucket=BUCKET, Key=self._prefix + name)

    def upload(self, folder):
        for file in folder.iterdir():
            self.put(file.name, file.read_bytes())


def once(matches, action):
    """Return a rule that does ``action()`` for the first request that ``matches``."""
    is_due = threading.Lock()
    return lambda request: action() if matches(request) and is_due.acquire(blocking=False) else None
