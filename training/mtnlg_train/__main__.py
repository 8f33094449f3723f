"""For `torchrun -m mtnlg_train`."""

from mtnlg_train.cli import main

if __name__ == "__main__":
    main()
