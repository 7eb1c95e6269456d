"""From a PyTorch module to the network that it becomes at infinite width."""
