"""A Hugging Face model repository that holds kernel files and one index of them."""

import functools
import json
import os
import queue
import random
import re
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from jitattn import documents
from jitattn.errors import StoreError
from jitattn.log import warn_once
from jitattn.store import kernel_file
from jitattn.store.kernel_file import DIGEST, KernelFile

FORMAT = 1

# A process waits this long for a hub in all. Each kernel that arrives earns back part of the compile that it saved.
PATIENCE_SECONDS = 2.0
_EARNED_SECONDS = 0.5

_INDEX = "index.json"
_PUSH_TIMEOUT_SECONDS = 30.0
_PUSH_TRIES = 10

T = TypeVar("T")


class Offer(NamedTuple):
    sha256: str
    compiler: str
    cuda_major: int


Index: TypeAlias = dict[str, list[Offer]]


def download(repo: str, revision: str, name: str, timeout: float) -> bytes:
    """One try, into memory. `hf_hub_download` needs a writable disk, and retries for minutes."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    try:
        headers = build_hf_headers()
    except OSError:  # in a container, the home that would hold a token may be closed to this user
        headers = build_hf_headers(token=False)
    url, data = hf_hub_url(repo, name, revision=revision), bytearray()
    with get_session().stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as reply:
        hf_raise_for_status(reply)
        for chunk in reply.iter_bytes():
            data += chunk
            if len(data) > kernel_file.MAX_BYTES:
                raise ValueError(f"{name} is larger than {kernel_file.MAX_BYTES // 2**20} MiB")
    return bytes(data)


def reason(error: BaseException) -> str:
    """The client's errors run to many lines, and come from a different HTTP library in each major version."""
    return " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__


def parse_index(data: bytes) -> Index:
    document = documents.parse(data.decode(errors="replace"), "JSON", _INDEX)
    documents.check_format(document.get("format"), FORMAT, _INDEX)
    try:
        index = {
            key: [Offer(build["sha256"], str(build["compiler"]), int(build["cuda_major"])) for build in builds]
            for key, builds in document["kernels"].items()
        }
        if all(re.fullmatch(DIGEST, offer.sha256) for offers in index.values() for offer in offers):
            return index
    except (KeyError, TypeError, ValueError, AttributeError):
        pass
    raise ValueError(f"{_INDEX} is malformed")


def _index_bytes(index: Index) -> bytes:
    kernels = {key: [offer._asdict() for offer in sorted(offers)] for key, offers in index.items()}
    return json.dumps({"format": FORMAT, "kernels": kernels}, indent=1, sort_keys=True).encode()


def split(address: str) -> tuple[str, str]:
    repo, _, revision = address.partition("@")
    return repo, revision or "main"


class Hub:
    """Fetches until the first failure of any kind, which costs one warning."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.failure: str | None = None
        self._patience = PATIENCE_SECONDS
        self._index: Index | None = None
        self._lock = threading.RLock()

    def index(self) -> Index:
        with self._lock:
            if self._index is None:
                self._index = self._ask(_INDEX, parse_index) or {}
        return self._index

    def fetch(self, key: str, sha256: str) -> KernelFile | None:
        kernel = self._ask(kernel_file.path_of(key, sha256), lambda data: kernel_file.unpack(data, key, sha256))
        self._patience = min(self._patience + _EARNED_SECONDS, PATIENCE_SECONDS)
        return kernel

    def _ask(self, name: str, parse: Callable[[bytes], T]) -> T | None:
        if self.failure:
            return None
        try:
            return parse(self._download_in_time(name))
        except Exception as error:
            with self._lock:
                self.failure = self.failure or f"{name}: {reason(error)}"
            warn_once(f"The hub {self.address} failed, and this process will not ask it again. {self.failure}.")
            return None

    def _download_in_time(self, name: str) -> bytes:
        from huggingface_hub import constants, get_session

        if constants.HF_HUB_OFFLINE:
            raise ConnectionError("HF_HUB_OFFLINE is set")
        get_session()  # its imports are no fault of the hub's, and take long on a busy host
        replies: queue.SimpleQueue[bytes | Exception] = queue.SimpleQueue()

        def work() -> None:
            try:
                replies.put(download(*split(self.address), name, 2 * PATIENCE_SECONDS))
            except Exception as error:
                replies.put(error)

        # The client's timeout bounds neither a name look-up nor a reply that trickles in.
        began = time.monotonic()
        threading.Thread(target=work, daemon=True).start()
        try:
            reply = replies.get(timeout=max(self._patience, 0))
        except queue.Empty:
            raise TimeoutError("it is too slow") from None
        self._patience -= time.monotonic() - began
        if isinstance(reply, Exception):
            raise reply
        return reply


at = functools.cache(Hub)
os.register_at_fork(after_in_child=at.cache_clear)


def _commit(api: Any, repo: str, branch: str, kernels: Sequence[KernelFile]) -> str:
    from huggingface_hub import CommitOperationAdd, errors

    head: str = api.repo_info(repo, revision=branch, timeout=_PUSH_TIMEOUT_SECONDS).sha
    try:
        index = parse_index(download(repo, head, _INDEX, _PUSH_TIMEOUT_SECONDS))
    except errors.RemoteEntryNotFoundError:
        index = {}
    additions = []
    for kernel in kernels:
        built = kernel.artifact
        offer, offers = Offer(kernel.sha256, built.compiler, built.cuda_major), index.setdefault(built.key, [])
        if offer not in offers:
            offers.append(offer)
            additions.append(CommitOperationAdd(kernel_file.path_of(built.key, kernel.sha256), kernel.data))
    if not additions:
        return head
    operations = [*additions, CommitOperationAdd(_INDEX, _index_bytes(index))]
    message = f"Add {len(additions)} kernels"
    # Naming the parent makes the hub refuse an index that lacks what someone else has pushed since.
    return str(api.create_commit(repo, operations, commit_message=message, revision=branch, parent_commit=head).oid)


def push(address: str, kernels: Sequence[KernelFile]) -> str:
    """Adds the kernels in one commit, and returns the address of that commit."""
    from huggingface_hub import HfApi, errors

    (repo, branch), api = split(address), HfApi()
    try:
        for _ in range(_PUSH_TRIES):
            try:
                return f"{repo}@{_commit(api, repo, branch, kernels)}"
            except errors.RepositoryNotFoundError:
                api.create_repo(repo, exist_ok=True)
            except errors.HfHubHTTPError as error:
                if error.response.status_code not in (409, 412):
                    raise
                time.sleep(random.random())
        raise TimeoutError(f"it changed under each of {_PUSH_TRIES} tries")
    except Exception as error:
        raise StoreError(
            f"The push to {address} failed: {reason(error)}. It needs the network and a token that may write there "
            "(`hf auth login`, or HF_TOKEN). It is safe to push again."
        ) from None
