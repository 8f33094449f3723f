"""What HTTP and gRPC calls pass through: authentication, limits, statuses, logs and metrics."""
