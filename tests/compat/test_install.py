from tests.api.test_imports import run


def test_other_code_gets_our_modules_and_only_after_install(tmp_path):
    script = """
        import importlib.metadata, importlib.util, sys, types
        import jitattn.compat

        assert importlib.util.find_spec("flash_attn") is None
        sys.modules["flash_mla"] = types.ModuleType("flash_mla")
        try:
            jitattn.compat.install()
            raise AssertionError("it hid a package")
        except jitattn.JitAttnError as error:
            assert "flash_mla is already imported" in str(error) and "flash_attn" not in sys.modules
        del sys.modules["flash_mla"]

        jitattn.compat.install()
        jitattn.compat.install()
        import flash_attn.layers.rotary, flash_attn_interface, flash_mla
        from flash_attn.bert_padding import unpad_input
        from flash_attn.flash_attn_interface import flash_attn_varlen_func

        assert flash_attn_varlen_func is jitattn.compat.flash_attn.flash_attn_varlen_func
        assert unpad_input is jitattn.compat.flash_attn.bert_padding.unpad_input
        assert (flash_attn_interface, flash_mla) == (jitattn.compat.flash_attn_interface, jitattn.compat.flash_mla)
        assert importlib.util.find_spec("flash_attn") and importlib.metadata.version("flash_attn") == "2.8.3"
        assert importlib.metadata.packages_distributions()["flash_attn"] == ["flash-attn"]

        from jitattn.families.peers import flash_builds
        assert "jitattn's own" in flash_builds.installed()  # or JITATTN_BACKEND=flash_attn would call itself
    """
    run(script, tmp_path)
