import json
import logging

from kvferry.daemon.logs import JsonFormatter, PlainFormatter

RECORD = logging.makeLogRecord(
    {"name": "kvferry", "levelname": "INFO", "msg": "got %s", "args": ("a\nb\x1b[2J",), "rank": 3}
)


def test_a_terminal_gets_one_plain_line_whatever_a_caller_sent():
    assert PlainFormatter().format(RECORD).endswith(r" info    kvferry: got a\nb\x1b[2J rank=3")


def test_anything_else_gets_one_line_of_json():
    (line,) = JsonFormatter().format(RECORD).splitlines()
    assert json.loads(line).items() >= {"message": "got a\nb\x1b[2J", "rank": 3}.items()
