"""The configuration: DeepSpeed's keys as one typed schema. Nothing here imports torch.

Start with `schema`, which declares every key that zeroimpl acts on, and `load`, which takes a
config through three steps and reports all problems at once:

    source       parses a file, a string or a mapping into plain dicts
    screening    resolves aliases, and handles the keys that the schema does not have
    schema       converts and checks each value, with pydantic

`offload` and `monitoring` hold more of the schema's blocks, `values` the types of their values, and
`foreign_keys` the DeepSpeed keys that zeroimpl does not implement. `effects`, `tidy` and
`json_schema` serve the `zeroimpl config` command.
"""

from zeroimpl.config.findings import ConfigError, ConfigWarning
from zeroimpl.config.load import ConfigSource, load_config, read_config
from zeroimpl.config.schema import BatchSizes, Config

__all__ = [
    "BatchSizes",
    "Config",
    "ConfigError",
    "ConfigSource",
    "ConfigWarning",
    "load_config",
    "read_config",
]
