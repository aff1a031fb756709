"""Where the log lines of a connector go."""

from kvferry_engine.logs import log, use_logger


def test_lines_go_to_the_logger_that_the_plug_in_names(monkeypatch, caplog):
    monkeypatch.setattr(log, "logger", log.logger)  # This restores the default afterwards.
    use_logger("engine.kvferry")
    log.warning("serving without kvferry")
    [record] = [record for record in caplog.records if record.name == "engine.kvferry"]
    assert (record.filename, record.message) == ("test_logs.py", "serving without kvferry")
