"""ZeRO: the weights, gradients and optimizer state of a model, kept in sharded flat buffers."""
