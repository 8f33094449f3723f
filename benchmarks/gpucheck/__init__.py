"""`make gpu-check`: the evidence that mtnlg is right and fast on a host's GPUs, with no network and no install."""
