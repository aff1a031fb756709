"""A real S3 server of the test's own, on loopback."""

import contextlib
import os
import secrets
import signal
import subprocess

from obstore.exceptions import GenericError
from obstore.store import S3Store

from tests.support import free_port, wait_until

BUCKET = "blocks"


class Minio:
    """Owns one MinIO process with one bucket. `environment` points a worker to it."""

    def __init__(self, folder):
        self._folder, self._address = folder, f"127.0.0.1:{free_port()}"
        (folder / "data" / BUCKET).mkdir(parents=True)
        self.access_key, self.secret = f"key{secrets.token_hex(8)}", secrets.token_hex(16)
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{self._address}",
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
        }
        self.start()

    def start(self):
        # With no update check, no calling home and no console, it opens no connection of its own.
        environment = dict.fromkeys(
            ["MINIO_UPDATE", "MINIO_CALLHOME_ENABLE", "MINIO_BROWSER"], "off"
        )
        environment |= {"MINIO_ROOT_USER": self.access_key, "MINIO_ROOT_PASSWORD": self.secret}
        environment |= {"HOME": str(self._folder), "PATH": os.environ["PATH"]}
        command = ["minio", "server", "--quiet", "--address", self._address, self._folder / "data"]
        # It dies with the test run. A frozen process could get its whole session hung up on.
        command = ["setpriv", "--pdeathsig", "KILL", *command]
        self.process = subprocess.Popen(
            command, env=environment, stdout=subprocess.DEVNULL, start_new_session=True
        )
        wait_until(self._answers, 60)

    def store(self, prefix=None):
        return S3Store(
            BUCKET,
            prefix=prefix,
            endpoint=self.environment["AWS_ENDPOINT_URL"],
            access_key_id=self.access_key,
            secret_access_key=self.secret,
            client_options={"allow_http": True},
            retry_config={"max_retries": 0},
        )

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()

    def _answers(self):
        assert self.process.poll() is None, "MinIO has exited"
        with contextlib.suppress(GenericError):
            self.store().list().collect()
            return True
        return False
