from importlib.util import find_spec

# `make test-sglang` runs these tests with the Python of an environment that has SGLang.
collect_ignore_glob = [] if find_spec("sglang") else ["test_*.py"]
