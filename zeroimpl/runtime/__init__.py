"""What happens during forward and backward: gathers, releases and reductions, in one order."""
