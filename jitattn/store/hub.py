"""A Hugging Face model repository that holds kernel files and one index of them."""

import contextlib
import functools
import json
import os
import queue
import random
import threading
import time
from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec

from jitattn.core import config_files
from jitattn.core.errors import StoreError
from jitattn.core.log import warn_once
from jitattn.store import kernel_file
from jitattn.store.kernel_file import DIGEST, KernelFile

FORMAT = 1

# A process waits this long for a hub in all. Each kernel that arrives earns back part of the compile that it saved.
PATIENCE_SECONDS = 2.0
_EARNED_SECONDS = 0.5

_INDEX = "index.json"
_PUSH_TIMEOUT_SECONDS = 30.0
_PUSH_TRIES = 10
_HICCUPS = (500, 502, 504)  # worth a second try, unlike 429 and 503, which ask us to stay away

T = TypeVar("T")


class Offer(msgspec.Struct, frozen=True, order=True):
    sha256: Annotated[str, msgspec.Meta(pattern=rf"^{DIGEST}\Z")]
    compiler: str
    cuda_major: int


class _IndexFile(msgspec.Struct):
    format: int
    kernels: msgspec.Raw = msgspec.Raw(b"null")  # read only once the format is known


Index: TypeAlias = dict[str, list[Offer]]


def download(repo: str, revision: str, name: str, timeout: float, *, retry: bool = True) -> bytes:
    """Into memory. `hf_hub_download` needs a writable disk, and retries for minutes."""
    from huggingface_hub import get_session, hf_hub_url
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    try:
        headers = build_hf_headers()
    except OSError:  # in a container, the home that would hold a token may be closed to this user
        headers = build_hf_headers(token=False)
    url, data = hf_hub_url(repo, name, revision=revision), bytearray()
    with get_session().stream("GET", url, headers=headers, timeout=timeout, follow_redirects=True) as reply:
        if retry and reply.status_code in _HICCUPS:
            return download(repo, revision, name, timeout, retry=False)
        hf_raise_for_status(reply)
        for chunk in reply.iter_bytes():
            data += chunk
            if len(data) > kernel_file.MAX_BYTES:
                raise ValueError(f"{name} is larger than {kernel_file.MAX_BYTES // 2**20} MiB")
    return bytes(data)


def _status(error: BaseException) -> int:
    """Or 0. The client's errors come from a different HTTP library in each major version."""
    return getattr(getattr(error, "response", None), "status_code", 0)


def reason(error: BaseException) -> str:
    """The cause and its cure, in one line. The client's own errors run to many."""
    from huggingface_hub import errors

    token = "(`hf auth login`, or HF_TOKEN)"
    if isinstance(error, errors.RevisionNotFoundError):
        return "the repository has no such branch or revision"
    if isinstance(error, errors.RepositoryNotFoundError) and _status(error) != 403:
        return f"the repository does not exist, or is private and needs a token that may see it {token}"
    said = " ".join(str(error).split())[:300].rstrip(".") or type(error).__name__
    if (status := _status(error)) in (401, 403):
        return f"{said}. It needs a token with that right {token}"
    if status == 429 or status >= 500:
        return f"the hub answers {status}, as it is {'limiting requests' if status == 429 else 'out of order'}"
    is_unreachable = any(kind.__name__ == "TransportError" for kind in type(error).__mro__)
    return f"the hub cannot be reached ({said}). Check the network and HF_ENDPOINT" if is_unreachable else said


def parse_index(data: bytes) -> Index:
    try:
        file = msgspec.json.decode(data, type=_IndexFile)
        config_files.check_format(file.format, FORMAT, _INDEX)
        return msgspec.json.decode(file.kernels, type=Index)
    except msgspec.MsgspecError as error:
        raise ValueError(f"{_INDEX} is malformed: {error}") from None


def _index_bytes(index: Index) -> bytes:
    kernels = msgspec.to_builtins({key: sorted(offers) for key, offers in index.items()})
    return json.dumps({"format": FORMAT, "kernels": kernels}, indent=1, sort_keys=True).encode()


def split(address: str) -> tuple[str, str]:
    repo, _, revision = address.partition("@")
    return repo, revision or "main"


class _Patience:
    """A clock that runs down while any thread waits, and no faster when many do."""

    def __init__(self) -> None:
        self._left, self._read_at, self._waiting = PATIENCE_SECONDS, 0.0, 0
        self._lock = threading.Lock()

    def left(self, *, earned: float = 0.0, joined: int = 0) -> float:
        with self._lock:
            now = time.monotonic()
            spent = now - self._read_at if self._waiting else 0.0
            self._left = min(self._left - spent + earned, PATIENCE_SECONDS)
            self._read_at, self._waiting = now, self._waiting + joined
            return self._left


class Hub:
    """Fetches until the first failure of any kind, which costs one warning."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.failure: str | None = None
        self._patience = _Patience()
        self._index: Index | None = None
        self._lock = threading.RLock()

    def index(self) -> Index:
        with self._lock:
            if self._index is None:
                self._index = self._ask(_INDEX, parse_index) or {}
        return self._index

    def fetch(self, key: str, sha256: str) -> KernelFile | None:
        kernel = self._ask(kernel_file.path_of(key, sha256), lambda data: kernel_file.unpack(data, key, sha256))
        self._patience.left(earned=_EARNED_SECONDS if kernel else 0.0)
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
        threading.Thread(target=work, daemon=True).start()
        self._patience.left(joined=1)
        try:
            while (left := self._patience.left()) > 0 or not replies.empty():  # other threads may earn more meanwhile
                with contextlib.suppress(queue.Empty):
                    if isinstance(reply := replies.get(timeout=max(left, 0)), Exception):
                        raise reply
                    return reply
        finally:
            self._patience.left(joined=-1)
        raise TimeoutError("it is too slow")


at = functools.cache(Hub)
os.register_at_fork(after_in_child=at.cache_clear)


def _head(api: Any, repo: str, branch: str, kernels: Sequence[KernelFile], public: bool) -> str:
    """The commit to build on. Makes the repository and the branch if need be."""
    from huggingface_hub import errors

    describe = functools.partial(api.repo_info, repo, timeout=_PUSH_TIMEOUT_SECONDS)
    try:
        info = describe()
    except errors.RepositoryNotFoundError:
        api.create_repo(repo, private=not public, exist_ok=True)
        info = describe()
    if info.private is False and not public and any(kernel.recipe.generated for kernel in kernels):
        raise StoreError("the repository is public, and the kernels hold your hooks. Make it private, or pass --public")
    if info.private and public:
        warn_once(f"{repo} stays private, as --public changes no repository that exists. Change that in its settings.")
    try:
        return str((info if branch == "main" else describe(revision=branch)).sha)
    except errors.RevisionNotFoundError:
        api.create_branch(repo, branch=branch, revision=info.sha, exist_ok=True)
        return str(info.sha)


def _commit(api: Any, repo: str, branch: str, head: str, kernels: Sequence[KernelFile]) -> str:
    from huggingface_hub import CommitOperationAdd, errors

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


def push(address: str, kernels: Sequence[KernelFile], *, public: bool = False) -> str:
    """Adds the kernels in one commit, and returns the address of that commit."""
    from huggingface_hub import HfApi

    (repo, branch), api = split(address), HfApi()
    for _ in range(_PUSH_TRIES):
        try:
            return f"{repo}@{_commit(api, repo, branch, _head(api, repo, branch, kernels, public), kernels)}"
        except Exception as error:
            is_overtaken = _status(error) in (409, 412)
            cause = "other pushes kept coming first" if is_overtaken else reason(error)
            if not is_overtaken and _status(error) not in _HICCUPS:
                break
        time.sleep(random.random())
    raise StoreError(f"The push to {address} failed: {cause}. It is safe to push again.")
