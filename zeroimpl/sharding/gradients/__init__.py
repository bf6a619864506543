"""Where gradients are kept, and how a script reads and edits them."""
