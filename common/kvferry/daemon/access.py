"""The commands' authentication settings, and the check against listening unprotected."""

from pydantic import SecretStr

from kvferry.daemon.credentials import Credentials, OwnCredentials
from kvferry.daemon.network import resolve
from kvferry.daemon.settings import Settings, StartupError, as_startup_error, flag
from kvferry.protocol.channels import Endpoint, check_token
from kvferry.types.addresses import HostPort


class AccessSettings(OwnCredentials, Settings):
    """The token and the certificate of a command, whether it is the leader or connects to one."""

    # The token has no flag, because every user of the machine can read a command line.
    token: SecretStr | None = None

    def read_token(self) -> str | None:
        """Return the checked token from `token` or `token_file`, or None if neither is set."""
        if self.token is not None and self.token_file is not None:
            raise StartupError("give KVFERRY_TOKEN or --token-file, not both")
        with as_startup_error():
            token = self.read_token_file()
            if self.token is not None:
                token = self.token.get_secret_value().strip()
            return None if token is None else check_token(token)


class ConnectionSettings(Credentials, AccessSettings):
    """The authentication settings of a command that connects to a leader."""

    def endpoint(self, address: str) -> Endpoint:
        """Return the endpoint of the leader at `address`, with this command's token and TLS."""
        with as_startup_error():
            tls = self.client_tls()
        return Endpoint(address, self.read_token(), tls)

    def check_credentials(self) -> None:
        """Raise StartupError if the token or the TLS settings cannot be used."""
        with as_startup_error():
            self.client_tls()
        self.read_token()


def check_listen_addresses(allow_remote: bool, **addresses: str) -> None:
    """Raise StartupError if a port with no authentication would be open to other machines.

    `allow_remote` is true if callers must authenticate, or if the operator gave --insecure.
    `addresses` maps the name of each setting to the address that will be listened on.
    """
    if allow_remote:
        return
    for name, address in addresses.items():
        if not is_loopback(HostPort.parse(address).host):
            raise StartupError(
                f"{flag(name)} {address} reaches beyond this machine with no"
                " authentication: give a token or client certificates, or else --insecure"
            )


def is_loopback(host: str) -> bool:
    """Return whether only this machine can reach a port that listens on `host`."""
    ips = resolve(host)
    if not ips:
        raise StartupError(f"cannot listen on {host}: no such host")
    return all(ip.is_loopback for ip in ips)
