"""Monitoring: TensorBoard events, utilisation, memory, traces and report.html."""
