"""Which of transformers' models choose keys for each query. Warm-up and the integration must agree on that.

A config's class is asked, since a file can hold keys that no code reads.
"""


def has_indexer(config: object) -> bool:
    """Such a model computes with `eager`'s mask, so it gets that one."""
    return hasattr(type(config), "index_topk")


def has_sparse_layers(config: object) -> bool:
    """Whether its layers go to the sparse kernels. That takes knowing how many keys each kind of layer can see."""
    return getattr(type(config), "model_type", None) == "deepseek_v4"
