"""The `kvferry` command line.

`main` is the entry point, and `commands` lists the subcommands. A subcommand is a function whose
first parameter is a settings class, and `options` turns that class's fields into flags. The
function's docstring is the subcommand's help text.

`up`, `status`, `transfer`, `layout`, `replay`, `demo`, `load` and `bench` are one subcommand each.
`explain` and `removal` are the subcommands of `kvferry cache`, and `drain` and `forget` those of
`kvferry group`.

`status_view` and `bench_view` format the longer outputs. `sources` merges flags, variables and the
TOML file, `connection` connects to a leader, and `output` prints text or JSON. The benchmarks and
workloads themselves are in kvferry_bench.
"""
