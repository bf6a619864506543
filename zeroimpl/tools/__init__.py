"""Tools that stand outside training: each is a verb of the `zeroimpl` command."""
