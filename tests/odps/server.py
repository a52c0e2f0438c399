"""A server that speaks MaxCompute's REST and tunnel protocols, and fails on request."""

import base64
import collections
import hmac
import itertools
import json
import re
import socketserver
import threading
import time
import uuid
import zlib
from dataclasses import dataclass, field
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit
from xml.etree import ElementTree
from xml.sax.saxutils import escape

import pyarrow as pa

from tests.odps import engine
from tests.odps.framing import frame, unframe

PROJECT = "shop"
ACCESS_ID, SECRET = "id-of-the-test", "secret-of-the-test"
ROWS_PER_BATCH = 500
LIMITED_ROWS = 10
_TABLE_PATH = re.compile(r"(/api)?/projects/(\w+)(?:/schemas/(\w+))?/tables/(\w+)")
_INSTANCE_PATH = re.compile(rf"(/api)?/projects/{PROJECT}/instances(?:/(\w+))?")
_PLAIN_TYPES = {
    "bigint": pa.int64(),
    "boolean": pa.bool_(),
    "double": pa.float64(),
    "float": pa.float32(),
    "string": pa.string(),
    "binary": pa.binary(),
    "date": pa.date32(),
    "datetime": pa.timestamp("ms", "UTC"),
    "timestamp": pa.timestamp("ns", "UTC"),
}
_STATUS_CODES = {308: "SlotReassignment", 403: "NoPermission", 429: "FlowExceeded"}
_clock = itertools.count(1_700_000_000)


def stored_type(sql):
    if match := re.fullmatch(r"array<(.*)>", sql):
        return pa.list_(stored_type(match[1]))
    if match := re.fullmatch(r"decimal\((\d+),(\d+)\)", sql):
        return pa.decimal128(int(match[1]), int(match[2]))
    return _PLAIN_TYPES[sql]


class Refusal(Exception):
    """Its arguments are the status, the code and the message."""


@dataclass
class Table:
    """columns, keys: name -> SQL type. parts: "pt=a" (or "") -> rows.

    primary_key makes it a Delta table. listed: by partition, the row counts in its statistics.
    """

    columns: dict
    keys: dict
    is_view: bool = False
    is_external: bool = False
    primary_key: list = field(default_factory=list)
    listed: dict = field(default_factory=dict)
    parts: dict = field(default_factory=dict)
    written: dict = field(default_factory=dict)

    def put(self, spec, rows):
        self.parts[spec], self.written[spec] = rows, next(_clock)

    def empty(self):
        return pa.schema({n: stored_type(sql) for n, sql in self.columns.items()}).empty_table()

    def describe(self):
        columns, keys = (
            [{"name": name, "type": sql} for name, sql in group.items()]
            for group in (self.columns, self.keys)
        )
        return {"columns": columns, "partitionKeys": keys}


@dataclass
class Session:
    table: Table
    spec: str
    written: int | None = None
    overwrite: bool = False
    status: str = "normal"
    blocks: dict = field(default_factory=dict)


@dataclass
class Instance:
    """A statement that has run. It shows as running to the first `polls` requests."""

    sql: str
    hints: dict
    polls: int
    result: Table | None = None
    error: str | None = None


class Server(ThreadingHTTPServer):
    """`faults[kind]` lists what the next requests of a kind get; `counts[kind]` counts them.

    Kinds: table, partitions, session, attach, data, upload, status, block, commit, sql, poll.
    Faults: an HTTP status; None, for none; "drop" (no answer); "lost" (done, but no answer);
    and for data: "cut", "short", "long", "empty", "corrupt", "expire".

    `quota` is (sessions, seconds): a new download session beyond that many in that time gets a 429.
    """

    def __init__(self, host="127.0.0.1", port=0):
        super().__init__((host, port), _Handler)
        self.url = f"http://{host}:{self.server_port}"
        self.tables, self.sessions = {}, {}
        self.faults = collections.defaultdict(collections.deque)
        self.counts = collections.Counter()
        self.tokens, self.encodings = set(), set()
        self.sorts_columns = False
        self.instances, self.polls, self.stopped = {}, 1, []
        self.quota, self.started = None, []
        self.partitions_per_page = 2
        self.lock = threading.Lock()
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def server_bind(self):
        """HTTPServer's own looks the host's name up, and a test's network has no name server."""
        socketserver.TCPServer.server_bind(self)
        self.server_port = self.server_address[1]

    @property
    def environment(self):
        """The variables that log a process in to this server."""
        return {
            "ODPS_ENDPOINT": f"{self.url}/api",
            "ODPS_TUNNEL_ENDPOINT": self.url,
            "ODPS_ACCESS_ID": ACCESS_ID,
            "ODPS_ACCESS_KEY": SECRET,
        }

    def inject(self, kind, *faults):
        self.faults[kind].extend(faults)

    def expire_sessions(self):
        for session in self.sessions.values():
            session.status = "expired"

    def handle_error(self, request, address):
        """Clients hang up on streams that they don't finish."""

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def respond(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query, keep_blank_values=True))
        self.body = self.read_body()
        self.fault, self.extra_headers, status = None, {}, 200
        try:
            with self.server.lock:
                self.authenticate(url.path)
                answer = self.route(url.path)
        except Refusal as refusal:
            status, code, message = refusal.args
            answer = {"Code": code, "Message": message}
        if self.fault in ("drop", "lost"):
            self.close_connection = True
            return
        answer = json.dumps(answer) if isinstance(answer, dict) else answer
        answer = answer.encode() if isinstance(answer, str) else answer
        self.send_response(status)
        for name, value in {"Content-Length": len(answer), **self.extra_headers}.items():
            self.send_header(name, value)
        self.end_headers()
        if self.fault == "cut":
            answer, self.close_connection = answer[: len(answer) * 2 // 3], True
        self.wfile.write(answer)

    do_GET = do_POST = do_PUT = respond

    def read_body(self):
        if self.headers.get("Transfer-Encoding") != "chunked":
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = bytearray()
        while True:
            size = int(self.rfile.readline(), 16)
            body += self.rfile.read(size + 2)[:-2]
            if not size:
                return bytes(body)

    def authenticate(self, path):
        """Check the request's signature, in its version 2 or 4."""
        who, _, signature = (
            self.headers.get("Authorization", "").removeprefix("ODPS ").partition(":")
        )
        access_id, *scope = who.split("/")
        key = SECRET.encode()
        if scope:
            key = b"aliyun_v4" + key
            for step in scope:
                key = hmac.digest(key, step.encode(), "sha256")
        headers = {name.lower(): value for name, value in self.headers.items()}
        lines = [
            self.command,
            *(headers.get(n, "") for n in ("content-md5", "content-type", "date")),
        ]
        lines += [f"{n}:{v}" for n, v in sorted(headers.items()) if n.startswith("x-odps-")]
        query = "&".join(f"{n}={v}" if v else n for n, v in sorted(self.query.items()))
        lines.append(path.removeprefix("/api") + (f"?{query}" if query else ""))
        right = base64.b64encode(hmac.digest(key, "\n".join(lines).encode(), "sha1")).decode()
        if (access_id, signature) != (ACCESS_ID, right):
            raise Refusal(403, "SignatureNotMatch", f"The signature of {access_id} is wrong.")
        self.server.tokens.add(headers.get("authorization-sts-token"))

    def begin(self, kind):
        self.server.counts[kind] += 1
        waiting = self.server.faults[kind]
        self.fault = waiting.popleft() if waiting else None
        if isinstance(self.fault, int) or self.fault == "drop":
            code = _STATUS_CODES.get(self.fault, "InternalServerError")
            raise Refusal(self.fault, code, "Injected.")
        if self.fault == "expire":
            self.server.expire_sessions()

    def route(self, path):
        project = f"/api/projects/{PROJECT}"
        if path == project:
            dates = ("x-odps-creation-time", "Last-Modified")
            self.extra_headers = {"x-odps-owner": "me", **dict.fromkeys(dates, formatdate(1))}
            return f"<Project><Name>{PROJECT}</Name></Project>"
        if path == f"{project}/tunnel":
            return self.server.url.removeprefix("http://")
        if match := _INSTANCE_PATH.fullmatch(path):
            if not match[2]:
                return self.run_sql()
            if match[2] not in self.server.instances:
                raise Refusal(404, "NoSuchObject", f"Instance not found - '{match[2]}'.")
            instance = self.server.instances[match[2]]
            return self.instance_status(instance) if match[1] else self.result(instance)
        match = _TABLE_PATH.fullmatch(path)
        if not match or match[2] != PROJECT:
            raise Refusal(404, "NoSuchObject", f"{path} is not found.")
        name = ".".join(filter(None, (match[3] or self.query.get("curr_schema"), match[4])))
        if name not in self.server.tables:
            raise Refusal(404, "NoSuchObject", f"Table not found - '{name}'.")
        table = self.server.tables[name]
        spec = self.query.get("partition", "").replace("'", "")
        if match[1]:
            return self.metadata(match[4], table, spec)
        if table.is_view or table.is_external or table.primary_key:
            raise Refusal(400, "MethodNotAllowed", "The tunnel doesn't serve this table.")
        if "downloads" in self.query or "downloadid" in self.query:
            return self.download(table, spec)
        return self.upload(table, spec)

    def metadata(self, name, table, spec):
        if "partitions" in self.query:
            self.begin("partitions")
            first = int(self.query.get("marker") or 0)
            end = first + self.server.partitions_per_page
            page = "".join(
                "<Partition>"
                + "".join(
                    '<Column Name="{}" Value="{}"/>'.format(*pair.split("="))
                    for pair in one.split(",")
                )
                + f"<CreationTime>1</CreationTime><LastModifiedTime>{table.written[one]}"
                f"</LastModifiedTime><PartitionSize>{table.parts[one].nbytes // 3}</PartitionSize>"
                f"<PartitionRecordCount>{table.listed.get(one, -1)}</PartitionRecordCount>"
                "</Partition>"
                for one in sorted(table.parts)[first:end]
            )
            marker = end if end < len(table.parts) else ""
            return f"<Partitions><Marker>{marker}</Marker>{page}</Partitions>"
        self.begin("table")
        written = table.written[spec] if spec else max(table.written.values(), default=1)
        about = {"createTime": 1, "lastModifiedTime": written}
        if spec:
            return f'<Partition><Schema format="Json">{json.dumps(about)}</Schema></Partition>'
        size = sum(rows.nbytes for rows in table.parts.values()) // 3
        about |= {"isVirtualView": table.is_view, "size": size, **table.describe()}
        if "extended" in self.query and table.primary_key:
            reserved = {"Transactional": "true", "PrimaryKey": table.primary_key}
            about["Reserved"] = json.dumps(reserved)
        return (
            f'<Table><Name>{name}</Name><Schema format="Json">{escape(json.dumps(about))}</Schema>'
            f"<Type>{'EXTERNAL' if table.is_external else 'MANAGED'}_TABLE</Type>"
            f"<LastModifiedTime>{formatdate(written, usegmt=True)}</LastModifiedTime></Table>"
        )

    def start_session(self, session):
        identity = uuid.uuid4().hex
        self.server.sessions[identity] = session
        return identity

    def live_session(self, identity):
        session = self.server.sessions[identity]
        if session.status == "expired":
            raise Refusal(409, "StatusConflict", "The upload|download session is expired.")
        return session

    def spend_quota(self):
        sessions, seconds = self.server.quota or (float("inf"), 0)
        now = time.monotonic()
        if len(self.server.started) >= sessions and now - self.server.started[-sessions] < seconds:
            raise Refusal(429, "FlowExceeded", "Your flow quota is exceeded.")
        self.server.started.append(now)

    def download(self, table, spec):
        if "downloads" in self.query:
            self.begin("session")
            self.spend_quota()
            if spec not in table.parts:
                raise Refusal(404, "NoSuchPartition", "The specified partition does not exist.")
            identity = self.start_session(Session(table, spec, table.written[spec]))
        else:
            self.begin("data" if "data" in self.query else "attach")
            identity = self.query["downloadid"]
        if self.live_session(identity).written != table.written[spec]:
            raise Refusal(409, "TableModified", "The table has been modified.")
        rows = table.parts[spec]
        if "data" in self.query:
            return self.stream(rows)
        about = {"RecordCount": rows.num_rows, "Schema": table.describe()}
        return {"DownloadID": identity, "Status": "normal", **about}

    def stream(self, rows):
        start, count = map(int, self.query["rowrange"].strip("()").split(","))
        if count < 1 or start + count > rows.num_rows:
            raise Refusal(400, "InvalidRowRange", "The specified row range is not valid.")
        count = {"short": count // 2, "long": count + 1, "empty": 0}.get(self.fault, count)
        if "columns" in self.query:
            names = self.query["columns"].split(",")
            rows = rows.select(
                sorted(names, key=rows.column_names.index) if self.server.sorts_columns else names
            )
        body = frame(rows.slice(start, count).to_batches(ROWS_PER_BATCH) if count else [])
        if self.fault == "corrupt":
            middle = len(body) // 2
            body = body[:middle] + bytes([body[middle] ^ 1]) + body[middle + 1 :]
        self.server.encodings.add(self.headers.get("Accept-Encoding"))
        if self.headers.get("Accept-Encoding") == "deflate":
            self.extra_headers["Content-Encoding"] = "deflate"
            return zlib.compress(body, 1)
        return body

    def upload(self, table, spec):
        if "uploads" in self.query:
            self.begin("upload")
            if spec not in table.parts and "create_partition" not in self.query:
                raise Refusal(404, "NoSuchPartition", "The specified partition does not exist.")
            identity = self.start_session(Session(table, spec, overwrite="overwrite" in self.query))
        else:
            self.begin({"GET": "status", "PUT": "block", "POST": "commit"}[self.command])
            identity = self.query["uploadid"]
        session = self.live_session(identity)
        if self.command != "GET" and session.status == "closed":
            raise Refusal(409, "StatusConflict", "The session is closed.")
        if self.command == "PUT":
            session.blocks[int(self.query["blockid"])] = unframe(self.body, table.empty().schema)
            return b""
        if self.command == "POST" and "uploadid" in self.query:
            kept = table.empty() if session.overwrite else table.parts.get(spec, table.empty())
            blocks = (session.blocks[number] for number in sorted(session.blocks))
            table.put(spec, pa.concat_tables([kept, *blocks]))
            session.status = "closed"
        blocks = [{"BlockID": number} for number in session.blocks]
        about = {"Schema": table.describe(), "UploadedBlockList": blocks}
        return {"UploadID": identity, "Status": session.status, **about}

    def run_sql(self):
        self.begin("sql")
        job = ElementTree.fromstring(self.body)
        settings = {one.findtext("Name"): one.findtext("Value") for one in job.iter("Property")}
        identity = f"i{job.findtext('.//Guid') or uuid.uuid4().hex}"
        self.extra_headers["Location"] = f"{self.server.url}/api/instances/{identity}"
        if identity not in self.server.instances:
            sql, hints = job.findtext(".//Query"), json.loads(settings.get("settings") or "{}")
            polls = 0 if sql.startswith("CREATE") else self.server.polls
            instance = self.server.instances[identity] = Instance(sql, hints, polls)
            try:
                if found := engine.execute(sql, hints, self.server.tables, Table, stored_type):
                    instance.result = Table(found[0], {})
                    instance.result.put("", found[1])
            except engine.SqlError as error:
                instance.error = f"ODPS-0130071: Semantic analysis exception - {error}"
        return b""

    def instance_status(self, instance):
        if self.command == "PUT":
            self.server.stopped.append(instance)
            return b""
        if "source" in self.query:
            task = f"<SQL><Name>task</Name><Query>{escape(instance.sql)}</Query></SQL>"
            return f"<Job><Tasks>{task}</Tasks></Job>"
        self.begin("poll")
        instance.polls -= 1
        status = "Running" if instance.polls >= 0 else "Terminated"
        task = (
            f'<Task Type="SQL"><Name>task</Name><Status>{"Failed" if instance.error else "Success"}'
            f"</Status><Result>{escape(instance.error or '')}</Result></Task>"
        )
        self.extra_headers = {"x-odps-start-time": formatdate(1, usegmt=True)}
        return f"<Instance><Status>{status}</Status><Tasks>{task}</Tasks></Instance>"

    def result(self, instance):
        """Serve the instance tunnel, which sends a TIMESTAMP as its seconds and nanoseconds."""
        if instance.result is None or instance.polls >= 0:
            raise Refusal(400, "InstanceNotTerminate", "The instance has no result.")
        rows = instance.result.parts[""]
        if "instance_tunnel_limit_enabled" in self.query:
            rows = rows[:LIMITED_ROWS]
        instance.result.parts[""] = engine.with_split_timestamps(rows)
        return self.download(instance.result, "")
