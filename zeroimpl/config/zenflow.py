"""The block of the schema for ZenFlow."""

from zeroimpl.config.values import ConfigBlock


class ZenFlow(ConfigBlock):
    pass
