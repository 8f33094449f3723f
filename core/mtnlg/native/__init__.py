"""What the server's and the trainer's C kernels share: vector headers, and one build for each instruction set."""
