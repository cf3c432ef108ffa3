"""How this replica was started, so that a cure can be spelled as its operator must type it."""

import re
import shlex
from dataclasses import dataclass

from liveloop_core.monitoring.settings import spell_value

_SETTING = re.compile(r"`[a-z_]+(\.[a-z_]+)+ = ")


@dataclass(frozen=True)
class Launch:
    url: str = ""  # empty where the admin commands find it by themselves
    config_file: str = ""
    config_lines: tuple[str, ...] = ()  # with no file: one that says what its flags do
    is_supervised: bool = False  # by `up`
    train_command: str = ""  # that starts a trainer for it
    train_needs: str = ""  # what that command leaves out, as it is secret

    def command(self, verb: str, policy: str, *arguments: object) -> str:
        """An admin command."""
        url = ["--url", self.url] if self.url else []
        return f"`{shlex.join(['liveloop', verb, policy, *map(str, arguments), *url])}`"

    @property
    def how_to_train(self) -> str:
        """A clause, for where no trainer runs."""
        if self.is_supervised:
            return (
                "it is loading, or is being restarted. If this lasts, the server's terminal or log says why"
            )
        if not self.train_command:
            return "start one with this server's config, store and Redis"
        return f"start one with `{self.train_command}`{self.train_needs and ', '}{self.train_needs}"

    def with_place_of_settings(self, text: str) -> str:
        """Adds where a setting goes, if the text names one."""
        if not _SETTING.search(text):
            return text
        if self.config_lines:
            lines = ", ".join(f"`{line}`" for line in self.config_lines)
            return f"{text} Settings need a config file in place of the model: begin it with {lines}."
        if self.config_file:
            return f"{text} Settings go in the policy's table in {self.config_file}, and take a restart."
        return text


def setting(key: str, value: object) -> str:
    """A line for the policy's table."""
    return f"`{key} = {spell_value(value)}`"
