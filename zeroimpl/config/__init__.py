"""The configuration: DeepSpeed's keys as one typed schema. Nothing here imports torch.

A config passes through three steps. `source` reads it, `screening` settles every key, and
`schema` types every value. `load` runs them and reports all that they find at once.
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
