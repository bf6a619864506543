"""How ranks find each other and exchange messages and tensors."""
