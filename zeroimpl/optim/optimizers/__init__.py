"""The optimizers that zeroimpl has of its own, each with its updater."""
