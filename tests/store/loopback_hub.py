"""As much of the Hugging Face Hub as its client needs, on 127.0.0.1, with a choice of faults."""

import base64
import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class LoopbackHub(ThreadingHTTPServer):
    request_queue_size = 64  # a connection beyond it waits a second

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        self.heads, self.commits, self.requests = {}, {}, []
        self.branches = {}  # beside main, which `heads` holds: (repo, branch) to commit
        self.private = set()
        self.fault = None
        self.hiccups = 0  # so many of the next downloads get a 502
        self.before_commit = lambda: None
        self.lock, self.stopped = threading.Lock(), threading.Event()
        threading.Thread(target=self.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()

    def commit(self, repo, files, branch="main"):
        commit = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[commit] = (self.commits[self.commit_at(repo, branch)] if repo in self.heads else {}) | files
        if branch == "main":
            self.heads[repo] = commit
        else:
            self.branches[repo, branch] = commit
        return commit

    def commit_at(self, repo, revision):
        return self.heads[repo] if revision == "main" else self.branches.get((repo, revision), revision)

    def stop(self):
        if not self.stopped.is_set():
            self.stopped.set()
            self.shutdown()
            self.server_close()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def reply(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        with contextlib.suppress(OSError):
            self.wfile.write(b"" if self.command == "HEAD" else body)

    def trickle(self):
        self.send_response(200)
        self.end_headers()
        with contextlib.suppress(OSError):
            while not self.server.stopped.wait(0.2):
                self.wfile.write(b" ")

    def resolve(self, repo, revision, name):
        hub = self.server
        hub.requests.append(name)
        if hub.fault == "silent":
            return hub.stopped.wait()
        if hub.fault == "trickle":
            return self.trickle()
        if hub.hiccups:
            hub.hiccups -= 1
            return self.reply(502)
        if hub.fault in (429, 503):
            return self.reply(hub.fault, RateLimit='"resolvers";r=0;t=200')
        if repo not in hub.heads:
            return self.reply(404, X_Error_Code="RepoNotFound")
        if (commit := hub.commit_at(repo, revision)) not in hub.commits:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if (data := hub.commits[commit].get(name)) is None:
            return self.reply(404, X_Error_Code="EntryNotFound")
        if hub.fault == "portal" or (hub.fault == "lying" and name.endswith(".kernel")):
            data = b"<html>Sign in</html>" if hub.fault == "portal" else data[:-1] + bytes([data[-1] ^ 1])
        return self.reply(200, data, ETag=hashlib.sha256(data).hexdigest(), X_Repo_Commit=commit)

    def kernel_api(self, repo, action, revision, folder):
        """What the `kernels` client asks about a repository of its own type."""
        commit = self.server.commit_at(repo, revision)
        files = self.server.commits[commit]
        if action == "revision":
            return self.reply(200, {"id": repo, "sha": commit, "siblings": [{"rfilename": name} for name in files]})
        if "recursive=true" in self.path.lower():
            listed = [{"type": "file", "path": name, "size": len(data)} for name, data in files.items()]
        else:
            within = {name.split("/")[1] for name in files if name.startswith(f"{folder}/")}
            listed = [{"type": "directory", "path": f"{folder}/{name}"} for name in within]
        return self.reply(200, [entry | {"oid": commit} for entry in listed])

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        if found := re.fullmatch(r"(?:/kernels)?/([^/]+/[^/]+)/resolve/([^/]+)/(.+)", self.path):
            return self.resolve(*found.groups())
        if self.path.startswith(("/api/organizations/", "/api/kernels/")):
            self.server.requests.append(self.path)
            if self.server.fault == "silent":
                return self.server.stopped.wait()
        if found := re.fullmatch(r"/api/organizations/(.+)/overview", self.path):
            return self.reply(200, {"name": found[1], "trustedKernelPublisher": True})
        found = re.match(r"/api/kernels/([^/]+/[^/]+)/(revision|tree)/([^/?]+)/?([^?]*)", self.path)
        if found and found[1] in self.server.heads:
            return self.kernel_api(*found.groups())
        found = re.match(r"/api/models/([^/]+/[^/?]+)(?:/revision/([^/?]+))?", self.path)
        if found and found[1] in self.server.heads and self.server.fault != "hidden":
            if (commit := self.server.commit_at(found[1], found[2] or "main")) not in self.server.commits:
                return self.reply(404, X_Error_Code="RevisionNotFound")
            return self.reply(200, {"id": found[1], "sha": commit, "private": found[1] in self.server.private})
        return self.reply(404, X_Error_Code="RepoNotFound")

    def do_POST(self):
        hub, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if hub.fault == "read-only":
            return self.reply(403, {"error": "The token may not write"})
        if self.path == "/api/repos/create":
            repo = "{organization}/{name}".format(**(asked := json.loads(body)))
            with hub.lock:
                if repo in hub.heads:
                    return self.reply(409, {"error": "It exists", "url": f"{hub.endpoint}/{repo}"})
                if asked.get("private") or asked.get("visibility") == "private":
                    hub.private.add(repo)
                hub.commit(repo, {})
            return self.reply(200, {"url": f"{hub.endpoint}/{repo}"})
        repo, action, branch = re.match(r"/api/models/(.+)/(preupload|commit|branch)/([^/?]+)", self.path).groups()
        if action == "branch":
            hub.branches.setdefault((repo, branch), json.loads(body).get("startingPoint", hub.heads[repo]))
            return self.reply(200, {})
        if hub.commit_at(repo, branch) not in hub.commits:
            return self.reply(404, X_Error_Code="RevisionNotFound")
        if action == "preupload":
            modes = {"uploadMode": "regular", "shouldIgnore": False}
            return self.reply(200, {"files": [{"path": file["path"], **modes} for file in json.loads(body)["files"]]})
        header, *files = (json.loads(line)["value"] for line in body.splitlines())
        hub.before_commit()
        with hub.lock:
            if header.get("parentCommit") not in (None, hub.commit_at(repo, branch)):
                return self.reply(412, {"error": "A commit has happened since"})
            commit = hub.commit(repo, {file["path"]: base64.b64decode(file["content"]) for file in files}, branch)
        return self.reply(200, {"commitOid": commit, "commitUrl": f"{hub.endpoint}/{repo}/commit/{commit}"})
