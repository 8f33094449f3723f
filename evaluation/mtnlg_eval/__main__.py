"""`python -m mtnlg_eval`."""

from mtnlg_eval.cli import main

if __name__ == "__main__":
    main()
