"""`kvferry group forget`: removes a group that has gone for good."""

from pydantic import Field

from kvferry.daemon.settings import GroupName
from kvferry.validation.requests import DEFAULT_GROUP
from kvferry_cli.connection import ClientSettings
from kvferry_cli.output import OutputSettings, print_json


class ForgetSettings(OutputSettings, ClientSettings):
    """The flags of `kvferry group forget`."""

    group: GroupName = Field(DEFAULT_GROUP, description="The group to forget.")


def run(settings: ForgetSettings) -> None:
    """Remove a group whose workers have all gone from the status, the metrics and the alerts.

    Its disk files are not touched. If its workers come back, so does the group.
    """
    settings.forget_group(settings.group)
    if settings.as_json:
        print_json({"forgotten": settings.group})
    else:
        print(f"group {settings.group}: forgotten")
