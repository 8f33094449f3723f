from support.onnx_fixtures import berts, ids, own_engine_cache, saved  # noqa: F401
