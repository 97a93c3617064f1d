"""As much of Google Cloud Storage's JSON API as gcsfs and TensorStore use, in memory and on loopback.

A client's address ends in a name of its own, under which the server notes what it reads and writes.
"""

import base64
import itertools
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

ROUTE = re.compile(
    r"/(?P<client>[^/]+)(/upload|/download)?/storage/v1/b/(?P<bucket>[^/]+)(/o/?(?P<name>.*))?"
)


class Transfer(NamedTuple):
    client: str
    verb: str
    key: str
    size: int


class FakeGCS(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.uploads, self.transfers = {}, {}, []
        self.generations, self.lock = itertools.count(1), threading.Lock()
        self.refuses = lambda key: False
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def variables(self, client):
        """With these, no library has another address, or looks for credentials or for a metadata server."""
        address = f"http://127.0.0.1:{self.server_port}/{client}"
        return {
            "STORAGE_EMULATOR_HOST": address,
            "FSSPEC_GCS_TOKEN": "anon",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "GCSFS_NO_TELEMETRY": "true",
            "NO_GCE_CHECK": "true",
            "EPATH_USE_TF": "false",
            "TENSORSTORE_GCS_HTTP_URL": address,
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "dummy",
            # Should Orbax ask what kind of bucket it is, Google's client stops at this missing file.
            "GOOGLE_APPLICATION_CREDENTIALS": f"{os.devnull}/none",
        }

    def moved(self, client, verb, pattern):
        """The bytes that a client has read or written, of the objects whose names hold the pattern."""
        own = (each for each in self.transfers if each[:2] == (client, verb))
        return sum(each.size for each in own if re.search(pattern, each.key))

    def handle_error(self, *_):
        """Clients hang up on requests that they no longer need."""


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def serve(self):
        url = urlsplit(self.path)
        route, self.query = ROUTE.fullmatch(url.path), dict(parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.client, self.bucket = route["client"], route["bucket"]
        with self.server.lock:
            status, content, headers = self.answer(route["name"], body)
        if isinstance(content, dict):
            content, headers = json.dumps(content).encode(), headers | {"Content-Type": "application/json"}
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_PUT = do_DELETE = serve

    def answer(self, name, body):
        if self.command in ("POST", "PUT"):
            return self.upload(body)
        if not name:
            return 200, {"name": self.bucket} if name is None else self.listing(), {}
        key = f"{self.bucket}/{unquote(name)}"
        if refusal := self.precondition(key):
            return refusal
        if key not in self.server.objects:
            return error(404, "No such object")
        if self.command == "DELETE":
            del self.server.objects[key]
            return 204, b"", {}
        content, details = self.server.objects[key]
        if self.query.get("alt") != "media":
            return 200, details, {}
        status, headers = 200, {"x-goog-generation": details["generation"], "x-goog-metageneration": 1}
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(asked[1]), min(len(content), int(asked[2] or len(content)) + 1)
            if start >= stop:
                return error(416, "Request range not satisfiable")
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{len(content)}"
            status, content = 206, content[start:stop]
        self.server.transfers.append(Transfer(self.client, "read", key, len(content)))
        return status, content, headers

    def precondition(self, key):
        generation = self.server.objects[key][1]["generation"] if key in self.server.objects else "0"
        if self.query.get("ifGenerationMatch", generation) != generation:
            return error(412, "Precondition failed")
        if generation != "0" and self.query.get("ifGenerationNotMatch") == generation:
            return 304, b"", {}

    def listing(self):
        prefix, items, folders = self.query.get("prefix", ""), [], set()
        for key, (_, details) in sorted(self.server.objects.items()):
            if key.startswith(f"{self.bucket}/{prefix}"):
                folder, slash, _ = details["name"].removeprefix(prefix).partition("/")
                if slash and self.query.get("delimiter"):
                    folders.add(f"{prefix}{folder}/")
                else:
                    items.append(details)
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def upload(self, body):
        name, kind = self.query.get("name"), self.query.get("uploadType")
        if kind == "resumable":
            number = len(self.server.uploads)
            self.server.uploads[str(number)] = json.loads(body)["name"]
            place = f"http://{self.headers['Host']}{urlsplit(self.path).path}?upload_id={number}"
            return 200, {}, {"Location": place}
        if kind == "multipart":
            header, body = re.fullmatch(rb"(?s).*?\n\n(.*?)\n--.*?\n\n(.*)\n--[^\n]*--", body).groups()
            name = json.loads(header)["name"]
        name = name or self.server.uploads[self.query["upload_id"]]  # test files fit one chunk
        key = f"{self.bucket}/{name}"
        if self.server.refuses(key):
            return error(403, "Forbidden")
        if refusal := self.precondition(key):
            return refusal
        crc = base64.b64encode(google_crc32c.value(body).to_bytes(4, "big")).decode()
        details = {"kind": "storage#object", "bucket": self.bucket, "name": name, "size": str(len(body))}
        details |= {"generation": str(next(self.server.generations)), "metageneration": "1", "crc32c": crc}
        self.server.objects[key] = body, details
        self.server.transfers.append(Transfer(self.client, "write", key, len(body)))
        return 200, details, {}

    def log_message(self, *_):
        pass


def error(code, message):
    return code, {"error": {"code": code, "message": message}}, {}
