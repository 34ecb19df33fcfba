"""`--attention-backend JITATTN`, which stands for one backend for each kind of layer."""
# ruff: noqa: E402

from typing import Any, ClassVar

from jitattn.integrations.releases import check_release

check_release("vllm")  # before the imports that another release may lack

from jitattn.integrations.vllm.backend import JitAttnBackend
from jitattn.integrations.vllm.common import Backend


def _backend_for(use_mla: bool, use_sparse: bool) -> type[Backend]:
    """vLLM's modules for MLA are slow to import."""
    if not use_mla:
        return JitAttnBackend
    if use_sparse:
        from jitattn.integrations.vllm.sparse import SparseBackend

        return SparseBackend
    from jitattn.integrations.vllm.mla import MLABackend

    return MLABackend


class Selector(JitAttnBackend):
    """vLLM has the flag's class validate a layer, and then imports the class that `full_cls_name` names.

    The config cannot say which that is, since an MLA model may have a plain draft.
    """

    _validated: ClassVar[type[Backend]] = JitAttnBackend

    @classmethod
    def validate_configuration(cls, **asked: Any) -> list[str]:
        cls._validated = _backend_for(asked["use_mla"], asked["use_sparse"])
        return cls._validated.validate_configuration(**asked)

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return cls._validated.__module__, cls._validated.__qualname__
