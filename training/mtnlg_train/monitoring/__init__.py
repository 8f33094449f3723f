"""What a run shows of itself: TensorBoard events, utilisation, memory, traces and report.html."""
