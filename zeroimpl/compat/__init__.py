"""DeepSpeed's API, translated into zeroimpl's. No training logic lives here.

"The alias" is the mode in which `import deepspeed` gives zeroimpl. `alias` turns it on, and `names`
maps each DeepSpeed name to the object that implements it; start with those two. A "client" is a
library that drives DeepSpeed, such as Transformers' `Trainer`, Accelerate, TRL or Lightning, and
`clients` adapts the engine to what they expect. The other modules implement DeepSpeed's functions
and classes, with its signatures.
"""

from zeroimpl.compat.alias import activate

__all__ = ["activate"]
