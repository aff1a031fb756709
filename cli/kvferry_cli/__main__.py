"""Runs the `kvferry` command as `python -m kvferry_cli`, which is how child daemons are started."""

from kvferry_cli.main import main

main()
