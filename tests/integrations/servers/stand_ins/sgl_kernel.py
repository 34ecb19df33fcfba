"""In place of SGLang's compiled operators, which need a GPU. Its engine imports many, and on a CPU calls none."""


def __getattr__(name):
    if name.startswith("__"):
        raise AttributeError(name)

    def missing(*_, **__):
        raise NotImplementedError(f"sgl_kernel.{name} needs a GPU.")

    return missing
