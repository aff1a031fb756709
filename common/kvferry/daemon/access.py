"""The settings that say who is let in, and the rule that nothing is exposed by accident."""

from pathlib import Path

from pydantic import Field, SecretStr

from kvferry.daemon.network import resolve
from kvferry.daemon.settings import Settings, StartupError, refusals_stop_startup
from kvferry.daemon.text import read_text
from kvferry.protocol.channels import Endpoint, Tls, check_token
from kvferry.types.addresses import HostPort


class AccessSettings(Settings):
    """A secret has no flag, since anyone on the machine can read a command line."""

    token: SecretStr | None = None
    token_file: Path | None = Field(
        None, description="A file with the cluster's shared token; or set KVFERRY_TOKEN."
    )
    tls_cert: Path | None = Field(None, description="This process's certificate, as PEM.")
    tls_key: Path | None = Field(None, description="The certificate's key, as PEM.")

    def read_token(self) -> str | None:
        if self.token is not None and self.token_file is not None:
            raise StartupError("give KVFERRY_TOKEN or --token-file, not both")
        with refusals_stop_startup():
            if self.token_file is not None:
                return check_token(read_text(self.token_file).strip())
            return (
                None if self.token is None else check_token(self.token.get_secret_value().strip())
            )


class DialSettings(AccessSettings):
    tls: bool = Field(False, description="Call the leader over TLS. Any --tls-* flag implies it.")
    tls_ca: Path | None = Field(None, description="The authority that vouches for the leader.")
    tls_server_name: str | None = Field(
        None, description="The name in the leader's certificate, if not the one dialled."
    )

    def endpoint(self, address: str) -> Endpoint:
        ca, cert, key, name = self.tls_ca, self.tls_cert, self.tls_key, self.tls_server_name
        with refusals_stop_startup():
            secure = any((self.tls, ca, cert, key, name))
            tls = Tls(ca=ca, cert=cert, key=key, server_name=name) if secure else None
        return Endpoint(address, self.read_token(), tls)


def refuse_exposure(guarded: bool, **addresses: str) -> None:
    """`addresses` are those to be listened on, by the names of their flags."""
    for name, address in addresses.items():
        if not guarded and not _is_loopback(HostPort.parse(address).host):
            raise StartupError(
                f"--{name.replace('_', '-')} {address} reaches beyond this machine with nothing to"
                " keep strangers out: give a token or client certificates, or else --insecure"
            )


def _is_loopback(host: str) -> bool:
    if not (found := resolve(host)):
        raise StartupError(f"cannot listen on {host}: no such host")
    return all(ip.is_loopback for ip in found)
