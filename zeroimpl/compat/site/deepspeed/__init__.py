"""This is zeroimpl. A job finds it under DeepSpeed's name after `zeroimpl.compat.activate()`."""

import sys

from zeroimpl.compat.alias import activate, populate

populate(sys.modules[__name__])
activate()  # a child process has inherited only the path that leads here
