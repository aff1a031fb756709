"""The token-file and TLS settings, defined once for the commands and the connectors.

These are plain pydantic models with no configuration of their own, so any settings class can
inherit their fields. Their methods raise InvalidRequest for a file that cannot be used.
"""

import os
from pathlib import Path

from pydantic import BaseModel, Field

from kvferry.daemon.settings import StartupError
from kvferry.daemon.text import read_text
from kvferry.errors import InvalidRequest
from kvferry.protocol.channels import Tls


class OwnCredentials(BaseModel):
    """The files with which a process proves its identity. The leader needs only these."""

    token_file: Path | None = Field(
        None, description="A file that holds the cluster's shared token; or set KVFERRY_TOKEN."
    )
    tls_cert: Path | None = Field(None, description="This process's TLS certificate, as PEM.")
    tls_key: Path | None = Field(None, description="The certificate's private key, as PEM.")

    def read_token_file(self) -> str | None:
        """Return the token file's text without surrounding whitespace, or None if none is set."""
        if self.token_file is None:
            return None
        try:
            return read_text(self.token_file).strip()
        except StartupError as error:
            raise InvalidRequest(str(error)) from None


class Credentials(OwnCredentials):
    """Everything that a process needs to connect to a leader that requires a token or TLS."""

    tls: bool = Field(
        False, description="Connect to the leader over TLS. Any --tls-* flag implies this."
    )
    tls_ca: Path | None = Field(
        None, description="The certificate authority that signed the leader's certificate, as PEM."
    )
    tls_server_name: str | None = Field(
        None, description="The name in the leader's certificate, if it differs from its address."
    )

    def client_tls(self) -> Tls | None:
        """Return the `tls` argument for a client, or None if no TLS setting is given."""
        if not (self.tls or self.tls_ca or self.tls_cert or self.tls_key or self.tls_server_name):
            return None
        return Tls(
            ca=self.tls_ca, cert=self.tls_cert, key=self.tls_key, server_name=self.tls_server_name
        )

    def client_token(self) -> str | None:
        """Return the `token` argument for a client: the token file's text, else KVFERRY_TOKEN.

        An empty token counts as none. This is for connectors; the commands receive
        KVFERRY_TOKEN as a setting, and use `AccessSettings.read_token`.
        """
        token = self.read_token_file()
        if token is None:
            token = os.environ.get("KVFERRY_TOKEN", "").strip()
        return token or None
